#include "server/solve/strategy_problem.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "core/base/status.h"
#include "rapidjson/encodedstream.h"
#include "rapidjson/error/en.h"
#include "rapidjson/reader.h"
#include "server/solve/inflating_stream.h"

namespace meshplan {
namespace {

using Row = std::vector<int64_t>;

// A list of lists of numbers, in which equal rows are held once.
struct Rows {
  void Add(const Row& row) {
    auto same = index_of.find(row);
    if (same == index_of.end()) {
      distinct.push_back(row);
      same = index_of.emplace(distinct.back(), distinct.size() - 1).first;
    }
    indices.push_back(same->second);
  }
  size_t size() const { return indices.size(); }
  const Row& operator[](size_t i) const { return distinct[indices[i]]; }

  std::vector<Row> distinct;
  std::vector<int> indices;
  absl::flat_hash_map<absl::Span<const int64_t>, int> index_of;  // Its keys view `distinct`.
};

enum class Shape { kObject, kRows, kLimit };

struct Field {
  std::string_view key;
  const Field* parent = nullptr;
  Shape shape = Shape::kObject;
  bool is_present = false;
  Rows rows;

  std::string Name() const {
    if (!parent) return "the file";
    return parent->parent ? absl::StrCat(parent->Name(), ".", key) : std::string(key);
  }
};

// Collects the format's fields from RapidJSON's events, and passes over any others.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): that is how RapidJSON calls them.
class Document : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Document> {
 public:
  bool Default() { return Skip(0) || Mismatch(); }
  bool Null() { return Skip(0) || (field_ == &limit_ ? Leave() : Mismatch()); }
  bool Int(int number) { return Int64(number); }
  bool Uint(unsigned number) { return Int64(number); }
  bool Int64(int64_t number) {
    if (depth_ == 2) {
      row_.push_back(number);
      return true;
    }
    if (field_ != &limit_) return Default();
    usage_limit_ = number;
    return Leave();
  }
  bool Uint64(uint64_t number) {
    if (number <= std::numeric_limits<int64_t>::max()) return Int64(static_cast<int64_t>(number));
    return Double(static_cast<double>(number));
  }
  bool Double(double number) {
    if (std::abs(number) >= 0x1p63 || number != std::trunc(number)) return Default();
    return Int64(static_cast<int64_t>(number));
  }

  bool StartObject() {
    if (Skip(1)) return true;
    if (field_->shape != Shape::kObject) return Mismatch();
    object_ = field_;
    return true;
  }
  bool Key(const char* text, rapidjson::SizeType length, bool /*copy*/) {
    if (skipped_ > 0) return true;
    field_ = nullptr;
    for (Field* field : fields_) {
      if (field->parent == object_ && field->key == std::string_view(text, length)) field_ = field;
    }
    if (!field_ || !std::exchange(field_->is_present, true)) return true;
    status_ = Invalid(field_->Name(), " is given twice");
    return false;
  }
  bool EndObject(rapidjson::SizeType /*count*/) {
    if (skipped_ > 0) return Skip(-1);
    object_ = object_->parent;
    return Leave();
  }

  bool StartArray() {
    if (Skip(1)) return true;
    if (field_->shape != Shape::kRows || depth_ == 2) return Mismatch();
    ++depth_;
    row_.clear();
    return true;
  }
  bool EndArray(rapidjson::SizeType /*count*/) {
    if (skipped_ > 0) return Skip(-1);
    if (--depth_ == 0) return Leave();
    field_->rows.Add(row_);
    return true;
  }

  const absl::Status& status() const { return status_; }

  absl::StatusOr<strategies::Problem> TakeProblem() {
    for (const Field* field : fields_) {
      if (!field->is_present && field != &limit_) return Invalid(field->Name(), " is missing");
    }
    if (usage_limit_.value_or(0) < 0) {
      return Invalid(limit_.Name(), " is ", *usage_limit_, ", but must not be negative");
    }
    strategies::Problem problem{.usage_limit = usage_limit_};
    RETURN_IF_ERROR(AddNodes(problem));
    RETURN_IF_ERROR(AddEdges(problem));
    problem.tables = std::move(edge_costs_.rows.distinct);
    return problem;
  }

 private:
  // Whether the value is, or is part of, that of an unknown field.
  bool Skip(int nesting) {
    constexpr int kMaxNesting = 100;  // The parser recurses.
    if (field_) return false;
    skipped_ += nesting;
    if (skipped_ <= kMaxNesting) return true;
    field_ = &file_;
    status_ = Invalid("it is nested more than ", kMaxNesting, " deep");
    return false;
  }

  bool Leave() {
    field_ = nullptr;
    return true;
  }

  bool Mismatch() {
    std::string name = field_->Name();
    if (depth_ > 0) absl::StrAppend(&name, "[", field_->rows.size(), "]");
    if (depth_ > 1) absl::StrAppend(&name, "[", row_.size(), "]");
    const char* expected = "a whole number of less than 2^63";
    if (field_->shape == Shape::kObject) expected = "a JSON object";
    if (field_->shape == Shape::kRows && depth_ < 2) expected = "a list";
    status_.Update(Invalid(name, " must be ", expected));
    return false;
  }

  static absl::Status CheckCount(const Field& field, const Field& like) {
    if (field.rows.size() == like.rows.size()) return absl::OkStatus();
    return Invalid(field.Name(), " has ", field.rows.size(), " entries, but ", like.Name(), " has ",
                   like.rows.size());
  }

  static absl::Status CheckLength(const Field& field, size_t i, size_t length, const char* why) {
    if (field.rows[i].size() == length) return absl::OkStatus();
    return Invalid(field.Name(), "[", i, "] has ", field.rows[i].size(), " entries, but needs ",
                   length, ": ", why);
  }

  absl::Status AddNodes(strategies::Problem& problem) const {
    RETURN_IF_ERROR(CheckCount(costs_, intervals_));
    RETURN_IF_ERROR(CheckCount(usages_, intervals_));
    for (size_t i = 0; i < intervals_.rows.size(); ++i) {
      const Row &interval = intervals_.rows[i], &costs = costs_.rows[i], &usages = usages_.rows[i];
      RETURN_IF_ERROR(CheckLength(intervals_, i, 2, "a begin and an end"));
      if (costs.empty()) return Invalid(costs_.Name(), "[", i, "] is empty, but needs a strategy");
      RETURN_IF_ERROR(CheckLength(usages_, i, costs.size(), "one for each cost"));
      if (const auto least = std::ranges::min_element(usages); *least < 0) {
        return Invalid(usages_.Name(), "[", i, "][", least - usages.begin(), "] is ", *least,
                       ", but must not be negative");
      }
      problem.nodes.push_back({interval[0], interval[1], costs, usages});
    }
    return absl::OkStatus();
  }

  absl::Status AddEdges(strategies::Problem& problem) const {
    RETURN_IF_ERROR(CheckCount(edge_costs_, ends_));
    for (size_t i = 0; i < ends_.rows.size(); ++i) {
      RETURN_IF_ERROR(CheckLength(ends_, i, 2, "an edge joins two nodes"));
      const Row& ends = ends_.rows[i];
      size_t pairs = 1;
      for (int64_t node : ends) {
        if (node < 0 || node >= problem.nodes.size()) {
          return Invalid(ends_.Name(), "[", i, "] names node ", node, ", but there are ",
                         problem.nodes.size(), " nodes, numbered from 0");
        }
        pairs *= problem.nodes[node].costs.size();
      }
      RETURN_IF_ERROR(CheckLength(edge_costs_, i, pairs, "one for each pair of strategies"));
      problem.edges.push_back(
          {static_cast<int>(ends[0]), static_cast<int>(ends[1]), edge_costs_.rows.indices[i]});
    }
    return absl::OkStatus();
  }

  Field file_;
  Field problem_{"problem", &file_};
  Field nodes_{"nodes", &problem_};
  Field intervals_{"intervals", &nodes_, Shape::kRows};
  Field costs_{"costs", &nodes_, Shape::kRows};
  Field usages_{"usages", &nodes_, Shape::kRows};
  Field edges_{"edges", &problem_};
  Field ends_{"nodes", &edges_, Shape::kRows};
  Field edge_costs_{"costs", &edges_, Shape::kRows};
  Field limit_{"usage_limit", &problem_, Shape::kLimit};
  const std::array<Field*, 9> fields_ = {&problem_, &nodes_, &intervals_,  &costs_, &usages_,
                                         &edges_,   &ends_,  &edge_costs_, &limit_};
  std::optional<int64_t> usage_limit_;

  const Field* object_ = nullptr;  // Whose keys come.
  Field* field_ = &file_;          // Whose value comes, if it is known.
  int depth_ = 0;                  // Of lists in that value.
  int skipped_ = 0;                // Open lists and objects in an unknown value.
  Row row_;
  absl::Status status_;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

rapidjson::ParseResult Parse(InflatingStream& bytes, Document& document) {
  constexpr unsigned kFlags = rapidjson::kParseFullPrecisionFlag;
  using Encoding = rapidjson::AutoUTF<unsigned>;
  // Deciding the encoding at each character would slow down what nearly all files are.
  if (const char* first = bytes.Peek4(); !first || (first[0] == '{' && first[1] != '\0')) {
    return rapidjson::Reader().Parse<kFlags>(bytes, document);
  }
  rapidjson::AutoUTFInputStream<unsigned, InflatingStream> text(bytes);
  return rapidjson::GenericReader<Encoding, rapidjson::UTF8<>>().Parse<kFlags>(text, document);
}

}  // namespace

absl::StatusOr<strategies::Problem> ReadStrategyProblem(int descriptor) {
  InflatingStream bytes(descriptor);
  Document document;
  const rapidjson::ParseResult result = Parse(bytes, document);
  RETURN_IF_ERROR(bytes.status());
  RETURN_IF_ERROR(document.status());
  if (result.IsError()) {
    return Invalid("invalid JSON at line ", bytes.Line(), ", byte ", result.Offset(),
                   bytes.at_end() ? ", where the file ends: " : ": ",
                   rapidjson::GetParseError_En(result.Code()));
  }
  return document.TakeProblem();
}

}  // namespace meshplan
