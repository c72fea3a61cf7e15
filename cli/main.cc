#include "cli/flags.h"

int main(int argc, char** argv) { return thresher::cli::Main({argv, argv + argc}); }
