#include <tensordict/tools/program.h>

int main(int argc, char** argv) { return tensordict::detail::run_program(argc, argv); }
