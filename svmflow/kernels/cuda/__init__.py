"""Kernel products of dense rows on an NVIDIA GPU. Needs the extra svmflow[gpu]."""
