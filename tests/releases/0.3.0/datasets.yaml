datasets:
  first:
    path: first.jsonl
  second:
    path: second.jsonl
  third:
    path: third.jsonl
