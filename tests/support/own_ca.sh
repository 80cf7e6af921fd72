#!/bin/sh
# Writes a root CA and an RSA intermediate, whose subject repeats an attribute, to the current directory.
set -eu
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-384 -nodes -days 900 -subj /CN=root -keyout root.key -out root.crt
openssl genrsa -traditional -out ca.key 2048
openssl req -x509 -key ca.key -days 400 -subj /DC=com/DC=example/CN=issuing -CA root.crt -CAkey root.key -out issuing.crt
cat root.crt issuing.crt >ca.crt
