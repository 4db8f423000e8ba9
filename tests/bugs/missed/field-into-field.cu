// A store runs off one field of a struct into the next.
//
// missed: both fields lie in one allocation, and PTX has no types

#include "../bug.cuh"

struct Account {
    char name[8];
    int balance;
};

__global__ void end_name(Account *account, int length) { account->name[length] = 0; }

void run(bool bug) { end_name<<<1, 1>>>(device_array<Account>(1), bug ? 8 : 7); }
