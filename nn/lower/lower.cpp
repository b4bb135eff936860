#include <tensordict/nn/lower/lower.h>

namespace tensordict::detail {

bool lower(Planner& planner) {
  static const Lowerings table = [] {
    Lowerings all;
    for (const auto add : {add_arithmetic, add_copies, add_draws, add_indexing, add_reductions}) add(all);
    if (element_kernels() == nullptr) return all;
    for (const auto add : {add_attention, add_products, add_rows, add_windows}) add(all);
    return all;
  }();
  const c10::FunctionSchema& schema = planner.operation().op.schema();
  const auto found = schema.name().starts_with("aten::") ? table.find(planner.name()) : table.end();
  return found != table.end() && found->second(planner);
}

std::string step_name(std::string_view kind, at::IntArrayRef sizes) {
  std::string name(kind);
  for (std::size_t i = 0; i < sizes.size(); ++i) name.append(i == 0 ? " [" : ", ").append(std::to_string(sizes[i]));
  return sizes.empty() ? name : name + "]";
}

}  // namespace tensordict::detail
