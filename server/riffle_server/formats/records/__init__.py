"""Files of length-delimited records, which mostly hold tf.train.Example messages."""
