#include "server/jobs/choice.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "server/requests/misses.h"

namespace meshplan {
namespace {

constexpr int kSmallOffer = 4;  // Nodes. Each size of such an offer is planned, with no survey.
constexpr int kMaxPlans = 256;
constexpr double kNever = std::numeric_limits<double>::infinity();
// A survey errs on the low side. Later sizes are taken to be off by this share of the least error
// of their offer's plans so far, but by no more than the limit.
constexpr double kTrustedError = 0.98, kLargestError = 1.1;

bool Beats(const v1::ChoiceRow& one, const v1::ChoiceRow& other) {
  return one.seconds() <= other.seconds() && one.cost() <= other.cost();
}

bool IsCheaper(const v1::ChoiceRow& one, const v1::ChoiceRow& other) {
  return std::tuple(one.cost(), one.seconds()) < std::tuple(other.cost(), other.seconds());
}

class Choice {
 public:
  Choice(const Request& request, Results& results,
         absl::FunctionRef<absl::StatusOr<Answer>(const Request&)> solve)
      : request_(request),
        results_(results),
        given_(*request.choice),
        deadline_(given_.deadline() > 0 ? given_.deadline() : kNever),
        solve_(solve),
        errors_(given_.offers_size(), kLargestError) {}

  absl::StatusOr<v1::ChooseResponse> Run() && {
    std::vector<v1::ChoiceRow> hopes;
    for (int offer = 0; offer < given_.offers_size(); ++offer)
      RETURN_IF_ERROR(Survey(offer, hopes));
    std::ranges::stable_sort(hopes, IsCheaper);
    for (const v1::ChoiceRow& hope : hopes) {
      if (!IsWorthPlanning(hope)) continue;
      if (++attempts_ > kMaxPlans) {
        Warn(absl::StrCat("only the ", kMaxPlans, " cheapest sizes were planned"));
        break;
      }
      RETURN_IF_ERROR(Plan(hope));
    }
    // The caller learns how far the deadline, or the memory, is from enough.
    const v1::ChoiceRow fastest = std::ranges::min(hopes, {}, [](const v1::ChoiceRow& hope) {
      return std::pair(hope.seconds(), -hope.nodes());
    });
    if (planned_.empty()) RETURN_IF_ERROR(Plan(fastest));
    if (planned_.empty()) return misses_.refusal();
    RETURN_IF_ERROR(KeepFrontier());
    return std::move(response_);
  }

 private:
  struct Found {
    Answer answer;  // Without its content.
    google::protobuf::RepeatedPtrField<std::string> warnings;
  };

  v1::ChoiceRow RowOf(int offer, int nodes, double step_seconds) const {
    const v1::Cluster& cluster = given_.offers(offer).custom_cluster();
    v1::ChoiceRow row;
    row.set_cluster(
        absl::StrCat(cluster.device().name(), ":", nodes, "x", cluster.devices_per_node()));
    row.set_seconds(step_seconds * static_cast<double>(given_.steps()));
    row.set_cost(row.seconds() / 3600 * nodes * cluster.devices_per_node() *
                 given_.offers(offer).price());
    row.set_offer(offer);
    row.set_nodes(nodes);
    return row;
  }

  // Adds each of the offer's sizes, with the best that can be hoped for it.
  absl::Status Survey(int offer, std::vector<v1::ChoiceRow>& hopes) {
    const int nodes = given_.offers(offer).custom_cluster().nodes();
    worker::Survey survey;
    if (nodes <= kSmallOffer) {
      survey.mutable_step_seconds()->resize(nodes, 0);
    } else {
      ASSIGN_OR_RETURN(const Request request, SurveyRequestOf(request_, offer));
      ASSIGN_OR_RETURN(const Answer answer, solve_(request));
      if (!survey.ParseFromString(answer.content.summary) || survey.step_seconds_size() != nodes)
        return absl::DataLossError("a damaged survey");
    }
    for (int count = 1; count <= nodes; ++count) {
      hopes.push_back(RowOf(offer, count, survey.step_seconds(count - 1)));
    }
    return absl::OkStatus();
  }

  bool IsWorthPlanning(v1::ChoiceRow hope) const {
    const auto is_alike = [&](const v1::ChoiceRow& row) { return row.offer() == hope.offer(); };
    const double error =
        kTrustedError * (absl::c_any_of(planned_, is_alike) ? errors_[hope.offer()] : 1);
    hope.set_seconds(hope.seconds() * error);
    hope.set_cost(hope.cost() * error);
    return std::isfinite(hope.seconds()) && hope.seconds() <= deadline_ &&
           absl::c_none_of(planned_, [&](const v1::ChoiceRow& row) { return Beats(row, hope); });
  }

  absl::Status Plan(const v1::ChoiceRow& hope) {
    ASSIGN_OR_RETURN(const Request request, PlanRequestOf(request_, hope.offer(), hope.nodes()));
    absl::StatusOr<Answer> answer = solve_(request);
    if (!answer.ok()) {
      return misses_.Note(hope.cluster(), answer.status(), *response_.mutable_warnings());
    }
    v1::Plan plan;
    if (!plan.ParseFromString(answer->content.summary))
      return absl::DataLossError("a damaged plan");
    v1::ChoiceRow& row =
        planned_.emplace_back(RowOf(hope.offer(), hope.nodes(), plan.step_seconds()));
    row.set_plan_id(plan.id());
    answer->content = {};
    plans_.emplace(plan.id(), Found{*std::move(answer), std::move(*plan.mutable_warnings())});
    if (hope.seconds() > 0) {
      errors_[hope.offer()] = std::min(errors_[hope.offer()], row.seconds() / hope.seconds());
    }
    return absl::OkStatus();
  }

  absl::Status AddRow(const v1::ChoiceRow& row) {
    *response_.add_rows() = row;
    auto& [answer, warnings] = plans_.at(row.plan_id());
    const auto& labels = given_.plan().labels();
    RETURN_IF_ERROR(results_.AddLabels(request_.tenant, {labels.begin(), labels.end()}, answer));
    for (const std::string& warning : warnings) {
      if (!absl::c_linear_search(answer.unstored, warning)) Warn(warning);
    }
    for (const std::string& warning : answer.unstored) Warn(OnSize(row.cluster(), warning));
    return absl::OkStatus();
  }

  absl::Status KeepFrontier() {
    std::ranges::stable_sort(planned_, IsCheaper);
    const v1::ChoiceRow* fastest = nullptr;
    for (const v1::ChoiceRow& row : planned_) {
      if (fastest != nullptr && Beats(*fastest, row)) continue;
      fastest = &row;
      if (row.seconds() <= deadline_) RETURN_IF_ERROR(AddRow(row));
    }
    if (!response_.rows().empty()) return absl::OkStatus();
    Warn(absl::StrFormat("no offer meets the deadline of %g s: the fastest found, %s, takes %.4g s",
                         deadline_, fastest->cluster(), fastest->seconds()));
    return absl::OkStatus();
  }

  void Warn(const std::string& warning) {
    if (!absl::c_linear_search(response_.warnings(), warning)) response_.add_warnings(warning);
  }

  const Request& request_;
  Results& results_;
  const v1::ChooseRequest& given_;
  const double deadline_;
  const absl::FunctionRef<absl::StatusOr<Answer>(const Request&)> solve_;
  std::vector<double> errors_;  // By offer: the least ratio of a plan's time to the survey's.
  std::vector<v1::ChoiceRow> planned_;
  std::map<std::string, Found> plans_;  // By id.
  int attempts_ = 0;
  Misses misses_;
  v1::ChooseResponse response_;
};

}  // namespace

absl::StatusOr<Answer> Choose(const Request& request, Results& results,
                              absl::FunctionRef<absl::StatusOr<Answer>(const Request&)> solve) {
  ASSIGN_OR_RETURN(const v1::ChooseResponse response, Choice(request, results, solve).Run());
  return Answer{.content = {response.SerializeAsString()}, .is_choice = true};
}

}  // namespace meshplan
