#include "server/requests/answer.h"

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "meshplan/v1/planner.pb.h"
#include "server/requests/wire.h"
#include "server/rpc/status.h"

namespace meshplan {

void Answer::Warn(std::string_view warning) {
  content.summary += AsField(v1::Plan::kWarningsFieldNumber, warning);
}

void Answer::NoteUnstored(std::string_view what, const absl::Status& why) {
  Warn(unstored.emplace_back(
      absl::StrCat("The server could not store ", what, ": ", why.message())));
}

std::string Answer::Response(bool with_detail) const {
  if (is_choice) return content.summary;
  v1::PlanResponse rest;
  rest.set_from_store(from_store);
  return AsField(v1::PlanResponse::kPlanFieldNumber,
                 with_detail ? content.summary + content.detail : content.summary) +
         rest.SerializeAsString();
}

std::string OutcomeOf(const absl::StatusOr<Answer>& answer) {
  google::longrunning::Operation operation;
  operation.set_done(true);
  if (answer.ok()) {
    google::protobuf::Any& response = *operation.mutable_response();
    CHECK(answer->is_choice ? response.PackFrom(v1::ChooseResponse())
                            : response.PackFrom(v1::PlanResponse()));
    response.set_value(answer->Response(/*with_detail=*/false));
  } else {
    *operation.mutable_error() = ToProto(answer.status());
  }
  return operation.SerializeAsString();
}

}  // namespace meshplan
