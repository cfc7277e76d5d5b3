#include "core/base/units.h"

#include <cmath>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "core/base/status.h"

namespace meshplan {

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  struct Unit {
    std::string_view name;
    double bytes;
  };
  constexpr Unit kUnits[] = {{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                             {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                             {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t unit_begin = lower.find_last_of("0123456789. ") + 1;
  double number = 0;
  if (absl::SimpleAtod(lower.substr(0, unit_begin), &number)) {
    for (const Unit& unit : kUnits) {
      const double bytes = std::round(number * unit.bytes);
      if (unit.name == lower.substr(unit_begin) && bytes >= 1 && bytes < 0x1p63) {
        return static_cast<int64_t>(bytes);
      }
    }
  }
  return Invalid(Quoted(text),
                 " is not a positive size such as 72GiB, 1.5GB or 4096; the units are ",
                 "B, kB, MB, GB, TB, KiB, MiB, GiB and TiB");
}

}  // namespace meshplan
