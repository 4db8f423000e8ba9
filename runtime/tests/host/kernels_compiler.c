// A stand-in for the driver's PTX compiler. Its machine code is the PTX itself.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int nvPTXCompilerGetVersion(unsigned *major, unsigned *minor) { return *major = 13, *minor = 0, 0; }
int nvPTXCompilerCreate(char **compiler, size_t length, const char *ptx) { return *compiler = strndup(ptx, length), 0; }
int nvPTXCompilerDestroy(char **compiler) { return free(*compiler), 0; }
int nvPTXCompilerGetCompiledProgramSize(char *compiler, size_t *size) { return *size = strlen(compiler) + 1, 0; }
int nvPTXCompilerGetCompiledProgram(char *compiler, char *out) { return strcpy(out, compiler), 0; }
int nvPTXCompilerGetErrorLogSize(char *compiler, size_t *size) { return *size = 0, 0; }
int nvPTXCompilerGetErrorLog(void) { return 0; }

int nvPTXCompilerCompile(void) {
    puts("compile");
    // It goes on only when the test has read the line that tells of the wait.
    if (getenv("STALL")) getchar();
    return getenv("REFUSE") != NULL;
}
