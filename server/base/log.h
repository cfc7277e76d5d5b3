// The server's log.

#ifndef MESHPLAN_SERVER_BASE_LOG_H_
#define MESHPLAN_SERVER_BASE_LOG_H_

#include <initializer_list>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/base/log_severity.h"

namespace meshplan {

// From now on, what is at least this severe goes to standard error as one JSON object on a line.
// That includes Abseil's LOG, which gRPC uses too.
void StartLog(absl::LogSeverity threshold);

using LogField = std::pair<std::string_view, std::variant<std::string_view, double>>;

// The values may be any bytes.
void Log(absl::LogSeverity severity, std::string_view message,
         std::initializer_list<LogField> fields);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_LOG_H_
