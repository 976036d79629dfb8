"""The backward walk over the tape: `grad`, `backward`, hooks and `PyLayer`."""
