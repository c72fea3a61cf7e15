#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace thresher {

Log::Log(std::shared_ptr<spdlog::logger> logger) : logger_(std::move(logger)) {
  if (logger_ == nullptr) {
    logger_ = std::make_shared<spdlog::logger>(
        "thresher", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  }
}

void Log::Info(absl::string_view text) const {
  logger_->log(spdlog::level::info, spdlog::string_view_t(text.data(), text.size()));
}

void Log::Warn(absl::string_view text) const {
  logger_->log(spdlog::level::warn, spdlog::string_view_t(text.data(), text.size()));
}

}  // namespace thresher
