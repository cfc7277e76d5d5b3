// Results as bytes, so that a stored one is sent without being parsed.

#ifndef MESHPLAN_SERVER_REQUESTS_ANSWER_H_
#define MESHPLAN_SERVER_REQUESTS_ANSWER_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/records.h"

namespace meshplan {

// A result, serialized. Its summary and its detail together are the whole message.
struct Answer {
  std::string key;  // In the store, unless it could not be stored.
  Content content;
  bool from_store = false;
  bool is_choice = false;             // Its summary is a `ChooseResponse`.
  std::vector<std::string> unstored;  // The warnings that `NoteUnstored` has added.

  // Only for a plan. The second warns that the store could not take `what`.
  void Warn(std::string_view warning);
  void NoteUnstored(std::string_view what, const absl::Status& why);

  // An `AnalyzeResponse` or a `PlanResponse`, which have the same fields, or that of a choice.
  std::string Response(bool with_detail) const;
};

// What the ledger keeps of a job: a google.longrunning.Operation that is done, with no name and no
// metadata. Its response is a summary.
std::string OutcomeOf(const absl::StatusOr<Answer>& answer);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_ANSWER_H_
