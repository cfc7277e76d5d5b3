// Holds the fake devices against what real ones saved.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/meta_info/analyze.h"
#include "core/torch/fake_runner.h"
#include "core/torch/measure/measure.h"
#include "gmock/gmock.h"
#include "tests/devices/samples.h"

namespace meshplan {
namespace {

std::string Simulated(const Graph& call, DeviceType device) {
  const Analysis analysis = Analyze(call, *MakeFakeRunner(device)).value();
  std::vector<ValueId> saved;
  int64_t other_bytes = 0;
  for (const SavedStorage& storage : analysis.context) {
    const auto name = std::ranges::find(call.value_names, storage.value);
    if (name == call.value_names.end()) {
      other_bytes += storage.bytes;
    } else {
      saved.push_back(static_cast<ValueId>(name - call.value_names.begin()));
    }
  }
  std::ranges::sort(saved);
  return SavedColumns(call, saved, other_bytes);
}

// A line's columns of what is saved. Attention's kernels differ in the few bytes of dropout's seed.
std::string WithoutSeeds(const std::string& line) {
  const std::vector<std::string> columns = absl::StrSplit(line, '\t');
  return absl::StrCat(columns.at(0), " ", columns.at(1), " ", std::stoll(columns.at(2)) / 32);
}

TEST(FakeDeviceTest, SavesWhatThisCpuDoes) {
  const Hardware cpu = FindHardware("cpu").value();
  for (const Graph& call : SampleCalls()) {
    const Measurement measured = Measure(call, cpu).value();
    EXPECT_EQ(Simulated(call, DeviceType::kCpu),
              SavedColumns(call, measured.saved, measured.internal_bytes));
  }
}

TEST(FakeDeviceTest, SavesWhatTheFixturesDevicesDid) {
  for (const auto& file : std::filesystem::directory_iterator(MESHPLAN_FIXTURES)) {
    SCOPED_TRACE(file.path());
    std::ifstream text(file.path());
    std::vector<std::string> lines;
    for (std::string line; std::getline(text, line);)
      lines.push_back(line.starts_with('#') ? line : WithoutSeeds(line));
    const DeviceType device =
        lines.at(0).starts_with("# cuda") ? DeviceType::kCuda : DeviceType::kCpu;
    for (const Graph& call : SampleCalls()) {
      EXPECT_THAT(lines, testing::Contains(WithoutSeeds(Simulated(call, device))));
    }
  }
}

}  // namespace
}  // namespace meshplan
