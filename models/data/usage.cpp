#include <tensordict/core/support/message.h>
#include <tensordict/models/data/checks.h>
#include <tensordict/models/data/stored.h>
#include <tensordict/models/data/table/rounding.h>
#include <tensordict/models/data/table/source.h>
#include <tensordict/models/modules/losses.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

namespace tensordict::detail {
namespace {

/// An entry of the data that is fit for some uses only. An empty reason allows that use.
struct Restriction {
  std::string subject;  // the file, and the column or the key
  std::string as_amount{};
  std::string as_code{};
  std::string as_mask{};
  bool is_indicator = false;  // Whichever of two classes is 1, a model learns the same from it.
};
using Restrictions = std::map<Key, Restriction>;

/// Whether a step computes with the size of the integers at `key`, as `mse` and `cast` do, and does not look them up or
/// compare them. Given floats in their place, it then has a derivative with respect to them. This holds for types of
/// any origin.
bool takes_as_amount(const BuiltStep& step, const Key& key) {
  const KeepRandomState random_state;
  const Evaluating evaluating(*step.module);
  const LenientDistributions lenient;
  const at::AutoGradMode with_grad(true);
  constexpr int64_t kRows = 2;
  TensorDict td({}, {kRows});
  at::Tensor probe;
  for (const auto& [name, spec] : step.inputs) {
    std::vector<int64_t> sizes{kRows};
    sizes.insert(sizes.end(), spec.shape.begin(), spec.shape.end());
    if (name == key) probe = at::zeros(sizes, at::kFloat).requires_grad_();
    td.set(name, name == key ? probe.clone() : at::full(sizes, spec.dtype == at::kBool ? 1 : 0, spec.dtype));
  }
  try {
    const std::vector<at::Tensor> weights = step.module->parameters();
    const std::vector<at::Tensor> buffers = step.module->buffers();
    const TensorDict outputs = step.module->forward(td.to(!weights.empty()   ? weights[0].device()
                                                          : !buffers.empty() ? buffers[0].device()
                                                                             : at::kCPU));
    return std::ranges::any_of(step.outputs, [&](const auto& output) {
      const at::Tensor result = outputs.get(output.first);
      return at::isFloatingType(output.second.dtype) && result.requires_grad() &&
             torch::autograd::grad({result.sum()}, {probe}, {}, true, false, /*allow_unused=*/true)[0].defined();
    });
  } catch (const std::exception&) {
    return false;  // It insists on integers.
  }
}

/// Leaves in `known` what is restricted after the step.
void check_step_usage(StepFamily family, Restrictions& known) {
  const BuiltStep& step = family[0];
  Restrictions inside = known;
  for (const StepFamily part : split_families(family.subspan(1))) {
    check_step_usage(part, step.is_sequence ? known : inside);
  }
  if (step.is_sequence) return;
  std::optional<Restriction> carried;
  const bool gives_floats =
      std::ranges::any_of(step.outputs, [](const auto& output) { return at::isFloatingType(output.second.dtype); });
  for (const auto& [key, spec] : step.inputs) {
    const auto found = known.find(key);
    if (found == known.end()) continue;
    const Restriction& entry = found->second;
    const auto refuse_if = [&](const std::string& reason, const char* use) {
      if (reason.empty()) return;
      fail<ConfigError>(entry.subject, ": ", step.path, " (", step.type, ") takes it as ", use, ", but ", reason);
    };
    if (at::isFloatingType(spec.dtype) || takes_as_amount(step, key)) {
      if (step.is_loss || !entry.is_indicator) refuse_if(entry.as_amount, "an amount");
    } else if (const Keys& keys = step.module->in_keys();
               dynamic_cast<const MaskedLoss*>(step.module.get()) != nullptr && keys.size() > 2 && key == keys.back()) {
      refuse_if(entry.as_mask, "a mask");
    } else if (gives_floats) {
      refuse_if(entry.as_code, "a code");
    } else {
      carried = entry;
    }
  }
  for (const auto& [key, spec] : step.outputs) {
    known.erase(key);
    if (carried) known.emplace(key, *carried);
  }
}

/// Whether the sorted names stand for 0 and 1.
bool are_truth_values(const std::vector<std::string>& names) {
  using Names = std::vector<std::string>;
  Names folded(names.size());
  std::ranges::transform(names, folded.begin(), fold_name);
  return std::ranges::count(std::array<Names, 4>{{{"false", "true"}, {"no", "yes"}, {"n", "y"}, {"0", "1"}}}, folded) >
         0;
}

Restrictions restrictions_of(const TableRows& rows) {
  Restrictions all;
  const TableColumns& columns = rows.columns();
  for (std::size_t i = 0; i < rows.format().entries.size(); ++i) {
    const TableEntry& entry = rows.format().entries[i];
    const std::vector<std::string>& names = entry.schema.names;
    const auto subject = [&](const std::string& line, const std::string& column) {
      return c10::str(rows.file(), line, ": column ", quote(column), " of ", quote_key(entry.key));
    };
    if (entry.schema.sort == EntrySchema::Sort::Category) {
      const std::span values(columns.values[i].const_data_ptr<int64_t>(), columns.lines.size());
      const auto first = std::ranges::find_if(values, [&](int64_t one) { return one >= 0 && !names[one].empty(); });
      if (first == values.end() || are_truth_values(names)) continue;
      const std::string cell = quote(names[*first]) + " is a category, whose number is only its alphabetical rank; ";
      all[entry.key] = {
          .subject = subject(c10::str(":", columns.lines[first - values.begin()]), entry.columns[0]),
          .as_amount = c10::str(cell, "for amounts, write plain numbers without units and list the column as [",
                                entry.columns[0], "]; for classes, use an embedding or cross_entropy"),
          .as_mask = cell + "write 0 and 1",
          .is_indicator = names.size() <= 2};
      continue;
    }
    Restriction made{subject("", entry.columns[0])};
    for (std::size_t k = 0; k < entry.columns.size() && made.as_amount.empty(); ++k) {
      if (const auto damage = columns.rounding[i][k].damage()) made = {subject("", entry.columns[k]), *damage};
    }
    if (entry.schema.sort == EntrySchema::Sort::Whole && rows.was_filled(i)) {
      made.as_code = "data.missing fills its gaps with the mean, which is another's code; list it in data.categories";
    }
    if (!made.as_amount.empty() || !made.as_code.empty()) all[entry.key] = std::move(made);
  }
  return all;
}

Restrictions restrictions_of(const StoredSource& stored) {
  constexpr int64_t kMostCells = 1 << 20;
  Restrictions all;
  for (const auto& [key, spec] : stored.specs()) {
    const at::ScalarType dtype = stored.rows().get(key).scalar_type();
    if (spec.dtype == at::kDouble || (dtype != at::kDouble && dtype != at::kLong && dtype != at::kInt)) continue;
    const at::Tensor whole = stored.rows().get(key);
    const int64_t width = whole.numel() / whole.size(0);
    const int64_t count = std::min({whole.size(0), Rounding::kRows, kMostCells / std::max<int64_t>(width, 1)});
    const at::Tensor values = whole.narrow(0, 0, count).reshape({count, width}).to(at::kDouble);
    const auto cells = values.accessor<const double, 2>();
    for (int64_t column = 0; column < width && count > 1 && !all.contains(key); ++column) {
      Rounding rounding;
      for (int64_t row = 0; row < count; ++row) rounding.add(cells[row][column]);
      if (const auto damage = rounding.damage()) {
        all[key] = {c10::str("the data's ", quote_key(key), width > 1 ? c10::str(", element ", column) : ""), *damage};
      }
    }
  }
  return all;
}

}  // namespace

void check_usage(const DataSource& data, std::span<const BuiltStep> steps) {
  Restrictions known;
  if (const auto* table = dynamic_cast<const TableSource*>(&data)) known = restrictions_of(table->rows());
  if (const auto* stored = dynamic_cast<const StoredSource*>(&data)) known = restrictions_of(*stored);
  if (known.empty()) return;
  for (const StepFamily family : split_families(steps)) check_step_usage(family, known);
}

}  // namespace tensordict::detail
