// meshplan-gpu-check [DEVICE]: measures the sample calls, and prints them as a fixture.

#include <cstdlib>
#include <iostream>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "core/torch/measure/measure.h"
#include "tests/devices/samples.h"
#include "torch/headeronly/version.h"

namespace meshplan {
namespace {

absl::Status Check(const Graph& call, const Hardware& hardware) {
  ASSIGN_OR_RETURN(const Measurement measured, Measure(call, hardware));
  std::cout << SavedColumns(call, measured.saved, measured.internal_bytes);
  bool is_plausible = true;
  for (const PassMeasurement& pass : {measured.forward, measured.backward}) {
    std::cout << absl::StreamFormat("\t%d\t%d\t%.3g", pass.made_bytes, pass.workspace_bytes,
                                    pass.seconds);
    is_plausible &= pass.made_bytes > 0 && pass.workspace_bytes >= 0 && pass.seconds > 0;
  }
  std::cout << '\n';
  return is_plausible ? absl::OkStatus() : absl::InternalError("it took no time or no memory");
}

int CheckAll(std::string_view device) {
  const absl::StatusOr<Hardware> hardware = FindHardware(device);
  if (!hardware.ok()) {
    std::cerr << hardware.status().message() << '\n';
    return EXIT_FAILURE;
  }
  std::cout << "# " << hardware->device << ", " << hardware->name
            << ", LibTorch " TORCH_VERSION "\n"
            << "# call, saved values, other saved bytes; for each pass: made, workspace, seconds\n";
  int exit_status = EXIT_SUCCESS;
  for (const Graph& call : SampleCalls()) {
    if (const absl::Status status = Check(call, *hardware); !status.ok()) {
      std::cerr << call.nodes.front().name << ": " << status.message() << '\n';
      exit_status = EXIT_FAILURE;
    }
  }
  return exit_status;
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) { return meshplan::CheckAll(argc > 1 ? argv[1] : "cuda"); }
