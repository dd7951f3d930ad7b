# A registry. Paths are relative to this file; `python examples/draw_shapes.py runs/shapes` draws the data.
datasets:
  pictures: {path: ../runs/shapes/pictures.jsonl}
  chats: {path: ../runs/shapes/chats.jsonl}
  captions: {path: ../runs/shapes/captions.jsonl, prefix: Describe the image.}
  questions: {path: ../runs/shapes/questions.jsonl}
  held_out_questions: {path: ../runs/shapes/held_out_questions.jsonl}
  boxes: {path: ../runs/shapes/boxes.jsonl}
  pairs: {path: ../runs/shapes/pairs.jsonl}
  reasoning: {path: ../runs/shapes/reasoning.jsonl}
  speech: {path: ../runs/shapes/speech.jsonl, prefix: Transcribe this.}
mixtures:
  shapes: [pictures, "chats#50"]
  broad: [pictures, captions, chats]
  best: [questions, chats]
