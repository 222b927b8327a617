# The paper trains the large enwik8 model on text8 with no other change.
extends: transformer-xl-enwik8-large
