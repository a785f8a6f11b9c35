# Model-written. compose_prompts.py fills each <slot> with one of a part's |-separated phrases.
# Each template has its weight.
templates:
  "<person> <activity>, <photo*2?>": 5
  "<person> in <clothes> <pose> <outdoors>, <daylight?>, <photo?>": 5
  "<portrait> of <person> with <feature>, <expression>, <studio>, <photo?>": 6
  "<group> <together>, <photo?>": 2
  "RAW photo, <person> wearing <clothes>, <expression>, <indoors>, <photo*2>, <quality*3>": 4
  "<worker>, <documentary>": 2
  "<wildlife>, <daylight?>, <nature_photo?>": 5
  "<pet> <pet_doing>, <photo?>": 3
  "<animal> <whimsy>, <render>": 4
  "<medium> of <animal> wearing <accessory>": 2
  "<landscape> <weather>, <daylight?>, <nature_photo?>": 5
  "<building> <setting>, <daylight>, <architecture?>": 4
  "<street> in <city> <weather>, <photo?>": 4
  "<decor> <room> with <furnishing>, <indoor_light>, <architecture?>": 4
  "<dish> <served>, <food_photo*2?>": 4
  "<colour> <product> on <surface>, <product_photo*2>": 3
  "<vehicle>, <daylight?>, <photo?>": 3
  "macro photograph of <tiny>, <macro?>": 1
  "<medium> of <subject>, <palette?>, <mood?>": 10
  "<subject> in the style of <movement>, <palette?>": 4
  "<hero> <legend_place>, <concept>, <mood?>, <quality*3?>": 6
  "<future>, <concept>, <palette?>, <quality*2?>": 4
  "<creature> <legend_place>, <concept>, <mood?>": 3
  "a <thing> made of <material>, <render?>": 3
  "a <colour_word> <thing> <relation> a <colour_word> <thing>": 2
  "<number> <things> on <surface>": 1
  "<design> of <emblem>, <flat*2>": 3
  "<lettering> that says \"<word>\"": 1
  "<abstract>, <palette>, <mood?>": 2
  "<subject>": 2
  "<Shot> of <person> in <clothes> <pose> <outdoors>. <Sentence_light>. <Sentence_detail>.": 3
  "<Shot> of <landscape> <weather>. <Sentence_light>. <Sentence_detail>.": 2
  "<tag_quality*3?>, 1girl, solo, <hair>, <hair_colour> hair, <eye_colour> eyes, <girl_outfit>, <tag_pose*2>, <tag_face>, <tag_place>, <tag_extra*2?>": 9
  "<tag_quality*3?>, 1boy, male focus, <boy_hair>, <hair_colour> hair, <eye_colour> eyes, <boy_outfit>, <tag_pose*2>, <tag_face>, <tag_place>, <tag_extra*2?>": 5
  "<tag_quality*2?>, <tag_pair>, <tag_together>, <tag_place>, <tag_extra*2?>": 2
  "<tag_quality*3?>, no humans, scenery, <tag_place>, <tag_extra*3>": 3
  "<tag_quality*2?>, no humans, <tag_object>, <tag_backdrop>": 2

parts:
  person: >-
    a young woman | a young man | an old woman | an old man | a middle-aged woman | a middle-aged man |
    a Nigerian woman | a Korean man | an Indian woman | a Mexican man | a Norwegian woman | an Egyptian man |
    a Japanese woman | a Brazilian man | an Irish woman | a Maori man | an Ethiopian woman | a Turkish man |
    a Vietnamese woman | a Jamaican man | a Peruvian woman | a Polish man | an Iranian woman |
    a graduate student | a retired teacher | a tall athlete | a grandfather | a heavyset man |
    a woman in her forties | a man in his sixties
  activity: >-
    painting at an easel by a window | repairing a bicycle in a shed | playing the cello on a rooftop |
    drinking coffee on a balcony | climbing a granite cliff | watering tomatoes in an allotment |
    surfing a turquoise wave | waiting for a bus in the snow | writing a letter by candlelight |
    doing yoga on a wooden jetty | carrying groceries up a steep street | asleep in a hammock |
    browsing records in a music shop | cooking noodles in a small kitchen | feeding pigeons in a square |
    paddling a kayak through mist | singing into an old microphone | typing on a laptop in a cafe |
    riding a horse along a ridge | hanging washing on a line | looking through a telescope |
    skiing through deep powder | knitting beside a stove | boxing in a dim gym | picking apples |
    running for a train | holding a sparkler at night | walking a dog in the fog | playing an upright piano
  clothes: >-
    a camel coat | a denim jacket | a white linen shirt | a tailored navy suit | a chunky knitted jumper |
    a black turtleneck | a red ski jacket | paint-stained overalls | a tweed waistcoat | a grey hoodie |
    an embroidered tunic | a trench coat | a floral shirt | motorcycle leathers | a velvet blazer |
    running gear | a striped sailor top | a fur-lined parka | a wide straw hat | a green poncho | evening wear
  pose: >-
    standing | sitting | walking | looking back | waving | crouching | smiling | waiting | dancing | reading a map
  outdoors: >-
    on a station platform | in a field of sunflowers | on a pebble beach | under cherry trees |
    in a narrow alley | on a suspension bridge | beside a frozen lake | in a bamboo grove | on a ferry deck |
    at a desert petrol station | in a flower market | on marble steps | in a pine forest | at a funfair |
    by a graffiti wall | on a mountain pass | in an olive grove | outside a corner shop | among sand dunes
  indoors: >-
    in a bookshop | in a hotel lobby | in a diner booth | in an art gallery | in a launderette |
    in a modern office | in the back of a taxi | in a workshop | on a staircase | at a kitchen table |
    in an airport lounge | in a recording studio | in an empty theatre | in a lift | in a conservatory
  portrait: >-
    a portrait | a close-up portrait | a headshot | a profile view | a half-length portrait |
    an editorial portrait | a candid photo | a passport photo | an extreme close-up
  feature: >-
    freckles | curly hair | a shaved head | long braids | wire-rimmed glasses | dimples | a nose ring |
    windblown hair | a small scar | bright green eyes | a neck tattoo | thick eyebrows | a headscarf |
    wet hair | dyed blue hair | a gap-toothed smile | face paint | a flat cap
  expression: >-
    laughing | deep in thought | looking at the camera | eyes closed | with a faint smile | surprised |
    tired | serious | squinting | looking away | proud | worried | calm
  studio: >-
    Rembrandt lighting | soft window light | against a grey backdrop | rim light | lit by neon |
    hard flash | high-key lighting | in deep shadow | lit by a campfire | dappled light | red and blue gels
  group: >-
    a large family | three old friends | an elderly couple | a group of students | two sisters |
    a father and his daughter | five colleagues | a crowd of neighbours | a young couple | twin brothers
  together: >-
    sharing dinner at a long table | hiking above the clouds | playing cards on a porch | around a bonfire |
    cheering in a stadium | posing in front of a camper van | building a snowman | on a picnic blanket |
    sheltering under one umbrella | decorating a cake | watching fireworks | rowing a boat | planting a tree
  worker: >-
    a blacksmith hammering hot iron | a beekeeper lifting a frame | a surgeon scrubbing in |
    a chef tossing a flaming pan | a glassblower at the furnace | a tailor cutting cloth |
    a firefighter in thick smoke | a pilot in the cockpit | a shepherd with a flock | a barista pouring milk |
    a scientist at a microscope | a carpenter planing a board | a florist tying a bouquet |
    a miner with a headlamp | a watchmaker with a loupe | a weaver at a loom | a conductor in mid-gesture |
    a mechanic under a car | a monk sweeping a courtyard | a fishmonger at dawn | a teacher at a blackboard
  documentary: >-
    documentary photograph | photojournalism | 1950s press photo | environmental portrait | available light |
    black and white | magazine feature | wide-angle lens | colour slide from the 1970s
  photo: >-
    35mm film | 50mm lens | 85mm f/1.4 | shallow depth of field | Kodachrome | Polaroid | bokeh |
    cinematic still | medium format | film grain | low angle | seen from above | smartphone photo |
    disposable camera | muted colours | sharp focus | lens flare | analogue photograph | telephoto lens | backlit
  quality: >-
    highly detailed | 8k | best quality | intricate | ultra realistic | award-winning | sharp details |
    masterpiece | 4k uhd | professional | HDR | high resolution | fine textures
  daylight: >-
    golden hour | at dawn | at dusk | midday sun | overcast light | by moonlight | blue hour | long shadows |
    soft morning light | late afternoon | at sunset | hazy light
  weather: >-
    after rain | in thick fog | under storm clouds | in winter | in early spring | in autumn | in a heatwave |
    under a rainbow | in falling snow | on a clear day | in a downpour | in high summer | on a windy day
  wildlife: >-
    a snow leopard on a rocky ledge | an elephant spraying dust | a kingfisher diving | a brown bear catching salmon |
    a pack of wolves crossing a river | flamingos in a salt lake | an octopus on a reef | a barn owl in flight |
    a humpback whale breaching | a chameleon on a twig | penguins on an ice floe | a stag in heather |
    a gorilla with her infant | a sea turtle over seagrass | giraffes at a waterhole | a red panda in a tree |
    a bison in a blizzard | a peacock with its tail spread | an otter floating on its back | a tiger wading |
    a cobra with its hood raised | a puffin with a beak full of fish | zebras in tall grass | a sloth hanging from a vine |
    a crocodile half submerged | a squirrel with an acorn | a school of sardines | a camel caravan |
    a polar bear and two cubs | an eagle landing | a hedgehog in fallen leaves | a macaw on a branch | a lion yawning
  nature_photo: >-
    nature photography | telephoto lens | drone shot | panorama | wide angle | nature documentary still |
    vivid colours | high dynamic range | large format photograph | black and white
  pet: >-
    a golden retriever | a tabby cat | a black kitten | a dachshund | a husky puppy | a Siamese cat | a pug |
    a border collie | a white rabbit | a ginger cat | a greyhound | a guinea pig | a poodle | a ferret
  pet_doing: >-
    asleep on a sofa | in a cardboard box | looking out of a window | running across a lawn | wrapped in a towel |
    playing in the snow | under a table | on a pile of laundry | in a bicycle basket | sniffing a daisy |
    lying in a sunbeam | with a party hat | on the back seat of a car | chasing a ball
  animal: >-
    a raccoon | a frog | an owl | a bear | a fox | a mouse | a penguin | a llama | a cat | a capybara | a badger |
    a koala | a duck | a tortoise | a pig | a hamster | a walrus | a goat | an axolotl | a crow | a panda
  whimsy: >-
    playing the drums | driving a tractor | baking bread | reading the newspaper | dressed as a detective |
    on a skateboard | piloting a biplane | serving tea | lifting weights | painting a fence | in a spacesuit |
    fishing from a leaf boat | working at a computer | juggling oranges | delivering the post | as a pirate captain
  accessory: >-
    a top hat | sunglasses | a golden crown | a knitted scarf | a bow tie | headphones | a suit of armour |
    a flower wreath | a lace ruff | a yellow raincoat | a monocle
  render: >-
    3D render | claymation | animated film still | picture book illustration | photorealistic | low poly |
    felt diorama | cartoon | octane render | voxel art | vinyl toy | stop motion
  landscape: >-
    a fjord with steep cliffs | a slot canyon | a lavender field | a mangrove swamp | a glacier lagoon |
    an alpine meadow | a black sand beach | a redwood forest | a salt flat | a waterfall in the jungle |
    a moor with standing stones | a winding river valley | limestone peaks above a river | a coral atoll |
    a wheat field with a lone oak | a tea plantation | a geyser basin | chalk cliffs above the sea |
    a desert oasis | a marsh with reeds | a mossy gorge | the open savannah | a crater lake | sea stacks in the surf |
    a dirt road through prairie | an orchard | a tundra plain | sandstone mesas
  building: >-
    a Gothic cathedral | a brutalist library | a thatched cottage | a glass pavilion | a wooden pagoda |
    a ruined abbey | a lighthouse | a mosque with blue tiles | an art deco cinema | a windmill | a red barn |
    a modernist villa | a stone castle | an abandoned factory | an A-frame cabin | a Greek temple |
    an observatory | a row of pastel houses | a treehouse | an adobe church | a Victorian mansion | a yurt
  setting: >-
    on a clifftop | beside a lake | in a dense forest | in the desert | on a snowy slope | overgrown with ivy |
    on a small island | among wildflowers | above a harbour | at the end of a gravel road | reflected in a canal
  architecture: >-
    architectural photography | symmetrical composition | wide angle | tilt-shift lens | architectural rendering |
    magazine photo | one-point perspective
  street: >-
    a busy crossing | a quiet side street | a street market | a rooftop view | a riverside walk | a tram stop |
    an old square | a cafe terrace | a skyline | a shopfront | a flight of steps | a traffic jam
  city: >-
    Tokyo | Paris | Lagos | New York | Istanbul | Mumbai | Lisbon | Havana | Seoul | Cairo | Amsterdam | Hanoi |
    Mexico City | Edinburgh | Marrakesh | Prague | Hong Kong | Buenos Aires | Sydney | Naples
  decor: >-
    a Scandinavian | a rustic | an industrial | a minimalist | a mid-century | a baroque | a cluttered |
    a Japanese | a bohemian | a futuristic | a derelict | a cosy
  room: living room | kitchen | bedroom | study | dining room | attic | hallway | restaurant | studio flat | hotel suite
  furnishing: >-
    tall windows | many houseplants | a stone fireplace | exposed beams | a wall of books | a patterned rug |
    a sea view | brass lamps | a chequered floor | a skylight | green velvet chairs | framed prints
  indoor_light: morning sun | warm lamplight | candlelight | soft daylight | light through blinds | at night
  dish: >-
    ramen with a soft egg | a margherita pizza | a cheeseburger and fries | assorted sushi | chicken curry with rice |
    a strawberry tart | tacos with lime | steamed dumplings | grilled salmon | a Greek salad | chocolate cake |
    croissants and jam | seafood paella | pumpkin soup | pastel macarons | spaghetti with clams | falafel and hummus |
    a rare steak | figs and cheese | mango sorbet | a cappuccino | iced lemonade | roast vegetables | cinnamon rolls
  served: >-
    on a rustic table | on a marble counter | at a street stall | in a fine restaurant | on a picnic cloth |
    on a silver tray | by a sunny window | on dark slate
  food_photo: >-
    food photography | overhead view | close-up | natural light | cookbook photo | moody lighting | appetising
  colour: >-
    a matte black | a white | a cherry red | a mint green | a brushed steel | a navy | a golden | an orange |
    a transparent | a pastel pink
  product: >-
    wristwatch | running shoe | teapot | handbag | film camera | desk lamp | electric guitar | fountain pen |
    game controller | backpack | coffee grinder | vase | helmet | radio | armchair | smartphone | ring | typewriter
  surface: >-
    a white background | a concrete plinth | wet stones | a mirror | folded silk | an oak desk | fine sand |
    a bed of moss | a glass shelf | a linen tablecloth
  product_photo: >-
    product photography | studio lighting | soft shadows | advertisement | catalogue photo | dramatic spotlight | centred
  vehicle: >-
    a steam locomotive on a viaduct | a rally car throwing up gravel | a tall ship in heavy seas |
    a rusty pickup in a field | a jet airliner above the clouds | a motorcycle on a coast road |
    hot air balloons over a valley | a double-decker bus | a container ship entering port | a rocket lifting off |
    a bullet train passing a mountain | a rescue helicopter | a scooter outside a bakery | a combine harvester |
    a racing yacht | a cable car above a gorge | a classic convertible | a seaplane on a lake | a fire engine
  tiny: >-
    a jumping spider | a snowflake | dew on a cobweb | a bee covered in pollen | a human iris | a butterfly wing |
    a circuit board | a dandelion seed | watch gears | a soap bubble | lichen on bark | a ladybird | a sliced kiwi |
    an amethyst cluster | a peacock feather | a match catching fire
  macro: focus stacked | black background | creamy bokeh | backlit | extreme detail
  medium: >-
    an oil painting | a watercolour | a charcoal drawing | a pencil sketch | an ink wash painting | a woodblock print |
    a gouache illustration | a pastel drawing | an etching | a mosaic | a paper collage | pixel art | a screen print |
    a digital painting | an embroidery | a crayon drawing | a vintage travel poster | a fresco | a comic panel |
    a risograph print | a palette knife painting | a chalk mural | a cyanotype | a vector illustration | a tapestry
  subject: >-
    <landscape> | <building> | <wildlife> | <worker> | <vehicle> | <person> <activity> | <pet> <pet_doing> |
    <group> <together> | <street> in <city> | <building> <setting> | a vase of <flowers> | <creature> | <hero>
  flowers: tulips | peonies | irises | poppies | white lilies | dried roses | daffodils | hydrangeas | dahlias
  movement: >-
    impressionism | art nouveau | ukiyo-e | cubism | surrealism | the Dutch Golden Age | Bauhaus posters | pointillism |
    expressionism | Persian miniatures | folk art | romanticism | fauvism | art deco | the Renaissance |
    1990s anime | pulp magazine covers | vaporwave | Byzantine icons | constructivism
  palette: >-
    earth tones | pastel colours | teal and orange | black and gold | cool blues | warm reds | neon colours |
    a limited palette | monochrome | jewel tones | sepia | violet and green | primary colours
  mood: serene | ominous | dreamlike | joyful | melancholy | epic | eerie | nostalgic | playful | mysterious
  hero: >-
    an elven archer | a dwarf smith | a knight in dented armour | a sorceress with a glowing staff | a hooded thief |
    an orc chieftain | a samurai | a Viking shieldmaiden | an old wizard | a vampire countess | a plague doctor |
    a desert nomad | a druid with antlers | a pirate queen | an angel with bronze wings | a necromancer |
    a wandering bard | a steampunk inventor | a gunslinger | an ice queen
  creature: >-
    a red dragon | a griffin | a stone golem | a nine-tailed fox | a giant serpent | a white unicorn | a troll |
    a spirit made of fire | a giant moth | a skeleton army | a walking tree | a ghostly stag | a goblin merchant |
    a winged lion | a two-headed hound
  legend_place: >-
    in an enchanted forest | before a ruined gate | on a floating island | in a crystal cave | in a throne room |
    on a burning battlefield | under two moons | in a misty graveyard | on a rope bridge | in a buried temple |
    at the edge of a frozen sea | in a lantern-lit tavern | on a tower in a storm | in a field of glowing flowers
  concept: >-
    concept art | fantasy illustration | matte painting | video game key art | trading card art | digital art |
    film still | book cover | volumetric lighting | dramatic lighting | painterly
  future: >-
    a cyberpunk alley with holograms | an android with a porcelain face | a colony on Mars | a giant mech in a hangar |
    a starship leaving a ringed planet | a solarpunk city with hanging gardens | an astronaut in an alien jungle |
    a rusty robot in a meadow | an underwater research base | a hacker surrounded by screens | flying cars between towers |
    a wasteland convoy | a derelict space freighter | a black hole with a glowing disc | an alien bazaar |
    an airship over a clockwork city | a soldier in powered armour | a flooded, overgrown metropolis |
    a portal in the desert | a lunar rover at earthrise | a cyborg in the rain | a ring-shaped space habitat
  thing: >-
    chair | teacup | boat | house | guitar | shoe | clock | bicycle | book | apple | umbrella | bird | horse | skull |
    lamp | car | hat | fish | key | bottle | rose | suitcase
  things: >-
    lemons | candles | marbles | pencils | eggs | seashells | toy cars | dice | pears | wine glasses | rubber ducks | coins
  material: >-
    glass | folded paper | ice | driftwood | knitted wool | chrome | jade | chocolate | clouds | toy bricks | copper wire |
    cracked porcelain | flowers | smoke | marble | jelly
  colour_word: red | blue | green | yellow | purple | white | black | pink | orange | silver
  relation: next to | behind | in front of | on top of | to the left of | above
  number: two | three | four | five | six
  design: >-
    a logo | a sticker | an app icon | a tattoo design | a seamless pattern | a postage stamp | an enamel pin |
    a coat of arms | a T-shirt print | a colouring page | a game icon
  emblem: <animal> | a <thing> | <creature> | a wave | the sun and moon | a pine tree | a rocket | a cactus
  flat: >-
    flat design | bold outlines | white background | minimalist | geometric | retro | two colours | vector art | line art
  lettering: >-
    a neon sign | a wooden signpost | a birthday cake | graffiti | a chalkboard | a mug | a shop awning | a poster
  word: OPEN | Hello | Welcome | CAFE | Dream | SALE | Home | EXIT | Good luck | 42
  abstract: >-
    swirling ink in water | a fractal spiral | overlapping circles | a marbled paper texture | flowing ribbons of light |
    shattered glass | a mandala | thick drips of paint | a topographic pattern | a distant nebula | glitch art |
    soft gradient waves | an impossible staircase | a kaleidoscope | cracked earth from above | woven fabric
  Shot: >-
    A wide photograph | A detailed painting | A still from a film | A softly focused picture | A crisp digital photo |
    A faded snapshot | A carefully composed image
  Sentence_light: >-
    Pale light falls from the left | The sky fills the upper half of the frame | The colours are cool and subdued |
    Everything is bathed in a warm glow | Strong contrast picks out every edge | The light is flat and even
  Sentence_detail: >-
    A few birds pass in the distance | The background is gently blurred | Leaves frame the foreground |
    The mood is quiet and a little lonely | The view is from a low angle | Much of the picture is empty space
  tag_quality: >-
    masterpiece | best quality | highres | absurdres | very aesthetic | ultra-detailed | official art | anime screencap |
    score_9, score_8_up | newest | illustration
  hair: >-
    long hair | short hair | ponytail | twintails | bob cut | single braid | hair bun | wavy hair | messy hair |
    blunt bangs | very long hair | hair ribbon | cat ears | pointy ears | hair flower
  boy_hair: short hair | spiked hair | messy hair | undercut | low ponytail | hair between eyes | beard | glasses | horns
  hair_colour: black | brown | blonde | white | silver | red | blue | pink | purple | green | orange | multicolored
  eye_colour: blue | brown | green | red | purple | yellow | grey | aqua
  girl_outfit: >-
    white dress, sun hat | kimono, obi | hoodie, headphones | armor, cape | witch hat, black robe | maid, apron |
    business suit | winter coat, scarf | lab coat | military uniform | gothic dress, frills | track jacket |
    sweater, long skirt | hanfu | spacesuit | overalls | miko, red hakama | leather jacket, jeans
  boy_outfit: >-
    black suit, necktie | plate armor | hooded cloak | yukata | bomber jacket | white shirt, suspenders | chef uniform |
    long coat, gloves | sportswear | techwear, mask | butler | haori, katana | turtleneck | pilot suit
  tag_pose: >-
    looking at viewer | upper body | full body | from side | from above | cowboy shot | holding book | holding umbrella |
    holding sword | hand up | dutch angle | looking back | wind | depth of field | holding cup | dynamic pose
  tag_face: >-
    smile | open mouth | closed mouth | blush | serious | grin | tears | one eye closed | expressionless | frown | smirk
  tag_place: >-
    outdoors, blue sky, cloud | city, night, neon lights | forest, sunbeam | library, bookshelf | shrine, torii |
    ocean, horizon | cafe, indoors | train interior | rooftop, sunset | flower field | snow, bare tree | ruins, overgrown |
    starry sky, shooting star | street, rain, puddle | castle, stained glass | summer festival, lantern |
    cherry blossoms, river | desert, sand | spacecraft interior | autumn leaves, stairs
  tag_extra: >-
    light particles | lens flare | falling petals | backlighting | reflection | bird | butterfly | chromatic aberration |
    watercolor (medium) | flat color | sketch | monochrome | retro artstyle | cinematic lighting | pastel colors | wide shot
  tag_pair: 2girls | 2boys | 1girl, 1boy | multiple girls | multiple boys | 1girl, dog | 1boy, dragon | chibi, 2girls
  tag_together: >-
    walking, side-by-side | back-to-back, fighting stance | laughing, eating | sitting, talking | running | waving |
    playing instrument | group picture, v
  tag_object: >-
    mecha, glowing eyes | cat, sleeping, animal focus | food focus, parfait, strawberry | dragon, wings, scales |
    still life, flower, vase | car, vehicle focus | slime (creature), sparkle | sword, gem, weapon focus |
    goldfish, bubble | bento, chopsticks | fox, multiple tails | robot, cable, rust | potion, bottle, glowing
  tag_backdrop: >-
    simple background | white background | black background | gradient background | blurry background | pixel art
