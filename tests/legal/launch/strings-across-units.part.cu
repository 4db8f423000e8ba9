// The other unit of strings-across-units.cu.

#include <stdio.h>

__global__ void speak_second(int *count) { printf("and the second %d\n", (*count)++); }
