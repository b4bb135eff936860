#include <tensordict/tools/cli.h>

int main(int argc, char** argv) { return tensordict::run_cli(argc, argv); }
