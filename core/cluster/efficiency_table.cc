#include "core/cluster/efficiency_table.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "core/base/status.h"
#include "core/cluster/presets.h"

namespace meshplan {
namespace {

double Interpolate(absl::Span<const EfficiencyGrid::Axis> axes, absl::Span<const double> factors,
                   const WorkShape& shape) {
  if (axes.empty()) return factors.front();
  const EfficiencyGrid::Axis& axis = axes.front();
  const size_t stride = factors.size() / axis.points;
  const auto at = [&](int point) {
    return Interpolate(axes.subspan(1), factors.subspan(point * stride, stride), shape);
  };
  const double size = shape.*axis.measure;
  if (!(size > axis.first)) return at(0);
  const double position =
      (axis.points - 1) * std::log(size / axis.first) / std::log(axis.last / axis.first);
  if (position >= axis.points - 1) return at(axis.points - 1);
  const int below = static_cast<int>(position);
  const double low = at(below);
  return low * std::pow(at(below + 1) / low, position - below);
}

}  // namespace

double Efficiency::At(const WorkShape& shape) const {
  double product = 1;
  for (const EfficiencyGrid& grid : grids) product *= Interpolate(grid.axes, grid.factors, shape);
  return product;
}

bool Efficiency::Covers(const WorkShape& shape) const {
  const auto is_inside = [&](const EfficiencyGrid::Axis& axis) {
    return shape.*axis.measure >= axis.least / 2 && shape.*axis.measure <= axis.most * 2;
  };
  return std::ranges::all_of(
      grids, [&](const EfficiencyGrid& grid) { return std::ranges::all_of(grid.axes, is_inside); });
}

const std::vector<EfficiencyTable>& EfficiencyTables() {
  using enum CollectiveKind;
  using enum Kernel::Family;
  using enum NumberFormat;
  constexpr bool kForward = false, kBackward = true;
  constexpr auto kBytes = &WorkShape::bytes, kDepth = &WorkShape::depth, kWidth = &WorkShape::width,
                 kOutputs = &WorkShape::outputs, kDevices = &WorkShape::devices;
  constexpr double kAny = std::numeric_limits<double>::infinity();
  static const auto& tables = *new std::vector<EfficiencyTable>{
#include "core/cluster/efficiencies.inc"
  };
  return tables;
}

const EfficiencyTable* FindEfficiencyTable(std::string_view name) {
  for (const EfficiencyTable& table : EfficiencyTables()) {
    if (table.measured_on.device.name == name) return &table;
  }
  return nullptr;
}

absl::Status ValidateEfficiencyTable(std::string_view name) {
  if (name.empty() || FindEfficiencyTable(name) != nullptr) return absl::OkStatus();
  std::vector<std::string_view> names;
  for (const EfficiencyTable& table : EfficiencyTables())
    names.push_back(table.measured_on.device.name);
  return Invalid("cluster.device.efficiency_table is ", Quoted(name), ", but must be one of ",
                 absl::StrJoin(names, ", "));
}

}  // namespace meshplan
