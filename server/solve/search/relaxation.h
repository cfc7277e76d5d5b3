// The dual of a priced model's linear relaxation, raised by sequential tree-reweighted message
// passing (Kolmogorov 2006). A message moves cost from a link to one of its variables, which
// changes no assignment's cost but does raise the sum of each table's least entry.
// It refers to the model.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_RELAXATION_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_RELAXATION_H_

#include <vector>

#include "absl/types/span.h"
#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/prices.h"
#include "server/solve/model/model.h"
#include "server/solve/search/residual.h"

namespace meshplan::strategies {

class Relaxation {
 public:
  explicit Relaxation(const Model& model);

  // The messages stay, so they need few sweeps after a small change.
  void SetPrices(const Prices& prices);

  // Leaves the variable only these values, until prices are set again.
  void Restrict(Variable v, const std::vector<bool>& allowed);

  const Table& messages() const { return messages_; }
  void set_messages(const Table& messages) { messages_ = messages; }

  // Passes messages backward, then forward. Returns the assignment that they suggest.
  Assignment Sweep();

  // No assignment that fits costs less. It holds whatever the messages' rounding.
  double Bound() const { return Split(nullptr); }

  // The bound, with what it leaves of the costs.
  Residual Rest() const;

  // By value: its priced cost and the messages to it. The lower, the more promising.
  std::vector<double> Belief(Variable v) const;

 private:
  float* To(const Arc& arc, bool own) {
    return &messages_[starts_[2 * arc.link + (arc.is_row == own)]];
  }
  const float* To(const Arc& arc, bool own) const {
    return &messages_[starts_[2 * arc.link + (arc.is_row == own)]];
  }
  double Split(Residual* residual) const;
  void Send(Variable v, bool forward);
  int Choose(Variable v, const Assignment& earlier);

  const Model* model_;
  std::vector<std::vector<double>> costs_;  // With prices.
  double worth_of_room_ = 0;
  size_t longest_sum_ = 0;      // The most terms behind any one of the bound's.
  std::vector<double> shares_;  // By variable: the part of its belief that each message carries.
  std::vector<size_t> starts_;  // Of each link's message to its column, and to its row.
  Table messages_, belief_, outgoing_;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_RELAXATION_H_
