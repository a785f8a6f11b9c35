"""The bundled teacher and the demo."""
