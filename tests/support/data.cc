#include "tests/support/data.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/ringbuffer_sink.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>

#include "absl/strings/str_join.h"
#include "common/values.h"

namespace thresher::test {

std::vector<float> Noise(uint64_t size, uint64_t seed, float scale) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, scale);
  std::vector<float> values(size);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

Vectors NoiseForRanks(int ranks, uint64_t size, uint64_t seed, float scale) {
  Vectors vectors;
  while (std::ssize(vectors) < ranks) {
    vectors.push_back(Noise(size, seed * 1000 + vectors.size(), scale));
  }
  return vectors;
}

std::vector<uint32_t> Bits(std::span<const float> values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), BitsOf);
  return bits;
}

std::string DataPath(const std::string& name) { return THRESHER_TEST_DATA "/" + name; }

std::string ReadAll(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

TemporaryDirectory::TemporaryDirectory() {
  std::string pattern = std::filesystem::temp_directory_path() / "thresher-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::shared_ptr<spdlog::logger> MemoryLogger() {
  return std::make_shared<spdlog::logger>("test",
                                          std::make_shared<spdlog::sinks::ringbuffer_sink_mt>(64));
}

std::string LoggedText(const spdlog::logger& memory_logger) {
  auto& sink = static_cast<spdlog::sinks::ringbuffer_sink_mt&>(*memory_logger.sinks()[0]);
  return absl::StrJoin(sink.last_formatted(), "");
}

}  // namespace thresher::test
