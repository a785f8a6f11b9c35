"""What a run hands over: weights, pipeline code, model card, Hub upload."""
