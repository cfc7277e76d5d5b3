#include "core/sizes/symbols.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/algorithm/container.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

constexpr size_t kMaxDigits = 16;

bool TakesOperands(Symbol::Op op, size_t count) {
  switch (op) {
    case Symbol::kFree:
    case Symbol::kNumber:
      return count == 0;
    case Symbol::kFloor:
    case Symbol::kRound:
    case Symbol::kCount:
      return count == 1;
    case Symbol::kProduct:
    case Symbol::kSum:
    case Symbol::kMin:
    case Symbol::kMax:
      return count >= 2;
    default:
      return count == 2;
  }
}

double ValueOf(const Symbol& symbol, const std::vector<double>& x) {
  switch (symbol.op) {
    case Symbol::kProduct:
      return absl::c_accumulate(x, 1.0, std::multiplies());
    case Symbol::kSum:
      return absl::c_accumulate(x, 0.0);
    case Symbol::kQuotient:
      return x[0] / x[1];
    case Symbol::kFloor:
      return std::floor(x[0]);
    case Symbol::kRound:
      return std::nearbyint(x[0]);
    case Symbol::kPower:
      return std::pow(x[0], x[1]);
    case Symbol::kMin:
      return std::ranges::min(x);
    case Symbol::kMax:
      return std::ranges::max(x);
    case Symbol::kEqual:
      return x[0] == x[1] ? 1 : 0;
    case Symbol::kLess:
      return x[0] < x[1] ? 1 : 0;
    case Symbol::kCount:
      return x[0];
    default:
      return symbol.value;
  }
}

absl::Status EvaluateOne(Symbols& symbols, SymbolId id) {
  Symbol& symbol = symbols[id];
  if (symbol.op >= Symbol::kShare || !symbol.cuts.empty()) {
    return Invalid("it belongs in a plan's program, not in a request's graph");
  }
  if (!TakesOperands(symbol.op, symbol.operands.size())) {
    return Invalid("its op does not take ", symbol.operands.size(), " operands");
  }
  std::vector<double> operands;
  for (SymbolId operand : symbol.operands) {
    if (operand < 0 || operand >= id)
      return Invalid("its operand ", operand, " is no earlier size");
    operands.push_back(symbols[operand].value);
  }
  symbol.value = ValueOf(symbol, operands);
  if (!std::isfinite(symbol.value) || (symbol.op == Symbol::kFree && symbol.value < 1)) {
    return Invalid("it is ", symbol.value, " for the largest batch");
  }
  return absl::OkStatus();
}

// `room` limits the work, since a product of products doubles with each entry.
absl::Status AppendDigits(const Symbols& symbols, SymbolId id, int& room, Digits& digits) {
  const Symbol& symbol = symbols[id];
  if (symbol.value != std::floor(symbol.value) || std::abs(symbol.value) > kMaxSize) {
    return Invalid("it is ", symbol.value, ", which is no integer up to 2^53");
  }
  if (--room < 0) return Invalid("it is a product of more than ", kMaxDigits, " sizes");
  if (symbol.op != Symbol::kProduct) {
    digits.push_back(
        {static_cast<int64_t>(symbol.value), symbol.op == Symbol::kNumber ? Digit::kNumber : id});
    return absl::OkStatus();
  }
  for (SymbolId operand : symbol.operands) {
    RETURN_IF_ERROR(AppendDigits(symbols, operand, room, digits));
  }
  return absl::OkStatus();
}

SymbolId InternDigit(const Digit& digit, Symbols& symbols) {
  const auto bound = static_cast<double>(digit.bound);
  if (!digit.varies()) return Intern({Symbol::kNumber, {}, bound}, symbols);
  if (digit.cuts.empty()) return digit.symbol;
  return Intern({digit.is_end ? Symbol::kEnd : Symbol::kShare,
                 {digit.symbol},
                 bound,
                 "",
                 {digit.cuts.begin(), digit.cuts.end()}},
                symbols);
}

}  // namespace

absl::Status Evaluate(Symbols& symbols) {
  for (SymbolId id = 0; id < symbols.size(); ++id) {
    RETURN_IF_ERROR(EvaluateOne(symbols, id), "sizes[", id, "]: ");
  }
  return absl::OkStatus();
}

absl::StatusOr<Size> SizeOf(const Symbols& symbols, SymbolId id) {
  if (id < 0 || id >= symbols.size()) return Invalid("there is no size ", id);
  Digits digits;
  int room = kMaxDigits;
  RETURN_IF_ERROR(AppendDigits(symbols, id, room, digits), "size ", id, ": ");
  double magnitude = 1;  // A digit of 0 hides how large the others are.
  for (const Digit& digit : digits) magnitude *= std::max(std::abs(1.0 * digit.bound), 1.0);
  if (magnitude > kMaxSize) return Invalid("size ", id, " overflows 2^53");
  return Size(digits);
}

SymbolId Intern(const Symbol& symbol, Symbols& symbols) {
  const auto found = absl::c_find_if(symbols, [&](const Symbol& other) {
    return other.op == symbol.op && other.value == symbol.value &&
           other.operands == symbol.operands && other.cuts == symbol.cuts;
  });
  const auto id = static_cast<SymbolId>(found - symbols.begin());
  if (found == symbols.end()) symbols.push_back(symbol);
  return id;
}

SymbolId Intern(const Size& size, Symbols& symbols) {
  const Digits digits = size.digits();
  if (digits.size() < 2) return InternDigit(digits.empty() ? Digit() : digits.front(), symbols);
  Symbol product{Symbol::kProduct, {}, static_cast<double>(size.bound())};
  for (const Digit& digit : digits) product.operands.push_back(InternDigit(digit, symbols));
  return Intern(product, symbols);
}

}  // namespace meshplan
