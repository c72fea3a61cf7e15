// Seeded inputs, files and logs for tests.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace spdlog {
class logger;
}

namespace thresher::test {

using Vectors = std::vector<std::vector<float>>;  // One for each rank.

std::vector<float> Noise(uint64_t size, uint64_t seed, float scale = 1);
Vectors NoiseForRanks(int ranks, uint64_t size, uint64_t seed, float scale = 1);

// For comparisons that tell -0 from 0 and hold for NaN.
std::vector<uint32_t> Bits(std::span<const float> values);

// A file in tests/data.
std::string DataPath(const std::string& name);
std::string ReadAll(const std::string& path);

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// A logger that remembers its last lines instead of printing them.
std::shared_ptr<spdlog::logger> MemoryLogger();
std::string LoggedText(const spdlog::logger& memory_logger);

}  // namespace thresher::test
