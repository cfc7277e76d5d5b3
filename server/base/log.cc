#include "server/base/log.h"

#include <cstdio>
#include <string>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "rapidjson/stringbuffer.h"
#include "rapidjson/writer.h"
#include "utf8_validity.h"

namespace meshplan {
namespace {

// Bytes that are not UTF-8 are read as Latin-1.
std::string AsUtf8(std::string_view text) {
  if (utf8_range::IsStructurallyValid(text)) return std::string(text);
  rapidjson::StringBuffer utf8;
  for (const unsigned char byte : text) rapidjson::UTF8<>::Encode(utf8, byte);
  return {utf8.GetString(), utf8.GetSize()};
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
  rapidjson::StringBuffer line;
  rapidjson::Writer<rapidjson::StringBuffer> json(line);
  json.SetMaxDecimalPlaces(6);
  const auto add_text = [&](std::string_view name, const std::string& text) {
    json.Key(name.data(), name.size());
    json.String(text.data(), text.size());
  };
  json.StartObject();
  add_text("time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()));
  add_text("level", absl::AsciiStrToLower(absl::LogSeverityName(severity)));
  add_text("message", AsUtf8(message));
  for (const auto& [name, value] : fields) {
    if (const double* number = std::get_if<double>(&value)) {
      json.Key(name.data(), name.size());
      json.Double(*number);
    } else if (const auto text = std::get<std::string_view>(value); !text.empty()) {
      add_text(name, AsUtf8(text));
    }
  }
  json.EndObject();
  line.Put('\n');
  std::fwrite(line.GetString(), 1, line.GetSize(), stderr);
}

}  // namespace meshplan
