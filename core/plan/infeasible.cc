#include "core/plan/infeasible.h"

#include <string>
#include <string_view>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

constexpr std::string_view kMinBudgetPayload = "meshplan/min_memory_budget";

}  // namespace

absl::Status Infeasible(const PlanOptions& options, int64_t budget, int64_t smallest,
                        std::string_view hint) {
  std::string message =
      absl::StrFormat("no plan fits in %d bytes; the smallest memory_budget that fits is %d bytes",
                      budget, smallest);
  if (!options.pins.empty()) {
    absl::StrAppend(&message, ", with the pins ",
                    absl::StrJoin(options.pins, ", ", [](std::string* out, const Pin& pin) {
                      out->append(Quoted(pin.pattern));
                    }));
  }
  if (!hint.empty()) absl::StrAppend(&message, ". The batch runs whole, since ", hint);
  absl::Status status = absl::FailedPreconditionError(message);
  status.SetPayload(kMinBudgetPayload, absl::Cord(absl::StrCat(smallest)));
  return status;
}

std::optional<int64_t> MinMemoryBudget(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kMinBudgetPayload);
  int64_t budget = 0;
  if (payload && absl::SimpleAtoi(std::string(*payload), &budget)) return budget;
  return std::nullopt;
}

}  // namespace meshplan
