// simulate FIRST COUNT [elastic|replicas|paces|kept] runs that many schedules of faults from that
// seed. With a count of 1, it shows each event.
#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "tests/support/churn.h"
#include "tests/support/replica_churn.h"
#include "tests/support/storm.h"

int main(int argc, char** argv) try {
  uint64_t first = 0;
  uint64_t count = 0;
  const bool elastic = argc == 4 && absl::string_view(argv[3]) == "elastic";
  const bool paces = argc == 4 && absl::string_view(argv[3]) == "paces";
  const bool kept = argc == 4 && absl::string_view(argv[3]) == "kept";
  const bool replicas = kept || paces || (argc == 4 && absl::string_view(argv[3]) == "replicas");
  const thresher::Pace pace = paces ? thresher::Pace::kOwn : thresher::Pace::kLockstep;
  if ((argc != 3 && !elastic && !replicas) || !absl::SimpleAtoi(argv[1], &first) ||
      !absl::SimpleAtoi(argv[2], &count)) {
    std::cerr << "usage: simulate FIRST_SEED COUNT [elastic|replicas|paces|kept]\n";
    return 2;
  }
  const std::vector<thresher::test::Variant> variants = thresher::test::AllVariantsAndFormats();
  uint64_t num_broken = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    std::ostream* const trace = count == 1 ? &std::cout : nullptr;
    const absl::Status status =
        kept       ? thresher::test::RunKeptChurn(seed, trace)
        : replicas ? thresher::test::RunReplicaChurn(seed, pace, trace)
        : elastic  ? thresher::test::RunChurn(seed, trace)
                   : thresher::test::RunStorm(variants[seed % variants.size()], seed, trace);
    if (status.ok()) continue;
    ++num_broken;
    std::cout << "seed " << seed << ": " << status.message() << '\n' << std::flush;
  }
  std::cout << count << " schedules, " << num_broken << " with a broken invariant\n";
  return num_broken == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
