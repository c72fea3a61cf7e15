#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace thresher {
namespace {

std::shared_ptr<spdlog::logger> StandardErrorLogger(spdlog::level::level_enum level) {
  auto logger = std::make_shared<spdlog::logger>(
      "thresher", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  logger->set_level(level);
  return logger;
}

}  // namespace

std::shared_ptr<spdlog::logger> WarningsOnlyLogger() {
  return StandardErrorLogger(spdlog::level::warn);
}

Log::Log(std::shared_ptr<spdlog::logger> logger)
    : logger_(logger ? std::move(logger) : StandardErrorLogger(spdlog::level::info)) {}

void Log::Info(absl::string_view text) const {
  logger_->log(spdlog::level::info, spdlog::string_view_t(text.data(), text.size()));
}

void Log::Warn(absl::string_view text) const {
  logger_->log(spdlog::level::warn, spdlog::string_view_t(text.data(), text.size()));
}

}  // namespace thresher
