#include "server/base/log.h"

#include <cstdio>
#include <string>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "utf8_validity.h"

namespace meshplan {
namespace {

// Bytes that are not UTF-8 are read as Latin-1.
std::string JsonString(std::string_view text) {
  const bool is_utf8 = utf8_range::IsStructurallyValid(text);
  std::string json = "\"";
  for (const unsigned char byte : text) {
    if (byte == '"' || byte == '\\') json += '\\';
    if (absl::ascii_iscntrl(byte) || (!is_utf8 && !absl::ascii_isascii(byte))) {
      absl::StrAppendFormat(&json, "\\u%04x", byte);
    } else {
      json += static_cast<char>(byte);
    }
  }
  return json + '"';
}

class Sink final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    Log(entry.log_severity(), entry.text_message(),
        {{"source", absl::StrCat(entry.source_basename(), ":", entry.source_line())}});
  }
};

}  // namespace

void StartLog(absl::LogSeverity threshold) {
  absl::InitializeLog();
  absl::SetMinLogLevel(static_cast<absl::LogSeverityAtLeast>(threshold));
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  absl::AddLogSink(new Sink);
}

void Log(absl::LogSeverity severity, std::string_view message,
         std::initializer_list<LogField> fields) {
  if (severity < absl::MinLogLevel()) return;
  std::string line =
      absl::StrFormat(R"({"time":"%s","level":"%s","message":%s)",
                      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()),
                      absl::AsciiStrToLower(absl::LogSeverityName(severity)), JsonString(message));
  for (const auto& [name, value] : fields) {
    if (const double* number = std::get_if<double>(&value)) {
      absl::StrAppend(&line, ",\"", name, "\":", *number);
    } else if (const auto text = std::get<std::string_view>(value); !text.empty()) {
      absl::StrAppend(&line, ",\"", name, "\":", JsonString(text));
    }
  }
  line += "}\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace meshplan
