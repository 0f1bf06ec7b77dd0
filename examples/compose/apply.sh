#!/bin/sh
# Applies the project, then copies each stage's credential to a separate directory for that stage to mount.
set -eu
umask 077

gateline apply --wait 180
for credential in .gateline/credentials/stages/*.json; do
    directory="/handout/$(basename "$credential" .json)"
    mkdir -p "$directory"
    cp "$credential" "$directory/next"
    mv "$directory/next" "$directory/$(basename "$credential")"
done
