continued: &id001
  global_batch_size: 3
  max_length: 32
  mixture: first*2+third#50
  on_changed_data: continue
  val_fraction: 0.1
continued_large: *id001
stream:
  batching: stream
  global_batch_size: 4
  max_length: 32
  mixture: first+second
  val_fraction: 0.1
