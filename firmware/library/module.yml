name: thinwire
build:
  cmake: .
