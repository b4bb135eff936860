#include <tensordict/models/profile/ledger.h>
#include <tensordict/models/profile/summary.h>
#include <tensordict/models/profile/timing.h>

#include <ranges>

namespace tensordict::detail {

void Ledger::next_round() {
  ++rounds_;
  makers_.clear();
  spans_.clear();
  open_spans_.clear();
}

Ledger::Account& Ledger::descend(Account& from, const Route& route) {
  Account* account = &from;
  for (const PartLabel& label : route) {
    auto found = std::ranges::find(account->inner, label.name, [](const Account& one) { return one.label.name; });
    if (found == account->inner.end()) {
      // Paths inside the model are those of its weights.
      const bool is_top = account == &root_ || account == &root_.inner.front();
      found = account->inner.insert(found, {label, is_top ? label.name : account->path + "." + label.name, account});
    }
    account = &*found;
  }
  return *account;
}

void Ledger::add_forward(const Route& step, const Event& event) {
  Account& part = descend(root_, step);
  makers_.emplace(event.first_node, nullptr);
  add_part(part, event);
  for (Account* outer = part.outer; rounds_ == 0 && outer != nullptr; outer = outer->outer) outer->shape = event.shape;
}

void Ledger::add_part(Account& part, const Event& event) {
  const Route none;
  std::vector<const Route*> upcoming(event.inner.size() + 1, &none);
  for (std::size_t i = event.inner.size(); i-- > 0;) {
    upcoming[i] = event.inner[i].route ? &*event.inner[i].route : upcoming[i + 1];
  }
  const Route* previous = &none;
  double booked_us = event.start_us;
  for (std::size_t i = 0; i < event.inner.size(); ++i) {
    const Event& inner = event.inner[i];
    Account& between = descend(part, shared_route(*previous, *upcoming[i]));
    Account& holder = inner.route ? descend(part, *inner.route) : between;
    book(Forward, between, booked_us, inner.start_us);
    if (inner.is_operation) {
      book(Forward, holder, inner.start_us, inner.end_us, &inner);
      // Also the node of a custom function, which is made before the function's first operation.
      makers_.emplace(inner.end_node, &holder);
    } else {
      makers_.emplace(inner.first_node, &between);
      add_part(descend(holder, {inner.label}), inner);
    }
    for (Account* layer = &holder; rounds_ == 0 && layer != &part; layer = layer->outer) layer->shape = inner.shape;
    if (inner.route) previous = &*inner.route;
    booked_us = inner.end_us;
  }
  book(Forward, part, booked_us, event.end_us);
  makers_.emplace(event.end_node, &part);
  if (rounds_ == 0) part.shape = event.shape;
}

void Ledger::add_backward(const Event& event) {
  open_spans_.clear();
  Account* part = nullptr;
  for (const Event& node : event.inner) {
    if (node.is_operation) continue;
    // A node that no part made, as in a pass that is computed again, counts with the one before it.
    const auto maker = makers_.upper_bound(node.node);
    if (maker != makers_.end() && maker->second != nullptr) part = maker->second;
    if (part == nullptr) continue;
    double booked_us = node.start_us;
    for (const Event& operation : node.inner) {
      book(Backward, *part, booked_us, operation.start_us);
      book(Backward, *part, operation.start_us, operation.end_us, &operation);
      booked_us = operation.end_us;
    }
    book(Backward, *part, booked_us, node.end_us);
  }
  makers_.clear();
  open_spans_.clear();
}

void Ledger::book(Direction direction, Account& part, double start_us, double end_us, const Event* operation) {
  Side& side = part.sides[direction];
  if (rounds_ == 0) {
    if (operation == nullptr) return;
    side.allocations += operation->allocations;
    side.allocated_bytes += operation->allocated_bytes;
    return;
  }
  Tally& tally = side.operations[operation != nullptr ? operation->label.name : ""];
  tally.round_us.resize(rounds_);
  tally.round_us.back() += end_us - start_us;
  extend_spans(direction, part, start_us, end_us);
  if (operation == nullptr) return;
  ++tally.calls;
  tally.flops += operation->flops;
  spans_.push_back({operation->label.name, batch_size_, start_us, end_us - start_us});
}

void Ledger::extend_spans(Direction direction, const Account& part, double start_us, double end_us) {
  std::vector<const Account*> chain;
  for (const Account* account = &part; account != nullptr; account = account->outer) chain.push_back(account);
  std::size_t depth = 0;
  for (const Account* account : std::views::reverse(chain)) {
    if (depth == open_spans_.size() || open_spans_[depth].first != account) {
      open_spans_.resize(depth);
      open_spans_.emplace_back(account, spans_.size());
      const char* const pass = direction == Forward ? "forward" : "backward";
      spans_.push_back({account == &root_ ? pass : account->path, batch_size_, start_us});
    }
    Profile::Span& span = spans_[open_spans_[depth++].second];
    span.duration_us = end_us - span.start_us;
  }
  open_spans_.resize(depth);
}

void Ledger::fit_forward(const Route& step, double median_us) { fit(Forward, descend(root_, step), median_us); }

void Ledger::fit_backward(double median_us) {
  if (work_of(Backward, root_).median_us > 0) fit(Backward, root_, median_us);
}

void Ledger::fit(Direction direction, Account& part, double median_us) {
  const double observed_us = work_of(direction, part).median_us;
  if (observed_us > 0) return scale(direction, part, median_us / observed_us);
  part.sides[direction].operations[""].round_us.assign(rounds_, median_us);
}

void Ledger::scale(Direction direction, Account& part, double factor) {
  for (auto& entry : part.sides[direction].operations) {
    for (double& time : entry.second.round_us) time *= factor;
  }
  for (Account& inner : part.inner) scale(direction, inner, factor);
}

// Medians are taken of the smallest things and then summed, since those of the sums would not add up.
Profile::Work Ledger::work_of(Direction direction, const Account& part, std::vector<double>& round_us) const {
  const Side& side = part.sides[direction];
  Profile::Work work{{}, 0, 0, side.allocations, side.allocated_bytes};
  const auto rounds = static_cast<double>(rounds_);
  for (const auto& [name, tally] : side.operations) {
    std::vector<double> samples = tally.round_us;
    samples.resize(rounds_);
    std::ranges::transform(round_us, samples, round_us.begin(), std::plus());
    const double median_us = timing_of(samples).median_us;
    Profile::Work own{{median_us, 0, rounds_}, 0, tally.flops / rounds};
    if (!name.empty()) own.operations.push_back({name, median_us, tally.calls / rounds, own.flops});
    add_work(work, own);
  }
  work.own_us = work.median_us;
  for (const Account& inner : part.inner) add_work(work, work_of(direction, inner, round_us));
  return work;
}

Profile::Work Ledger::work_of(Direction direction, const Account& part) const {
  std::vector<double> round_us(rounds_);
  Profile::Work work = work_of(direction, part, round_us);
  work.p99_us = std::max(timing_of(round_us).p99_us, work.median_us);
  return work;
}

Profile::Part Ledger::part_of(const Account& account) const {
  Profile::Part part{batch_size_, account.path, account.label.type, account.shape, work_of(Forward, account), {}, {}};
  if (Profile::Work backward = work_of(Backward, account); backward.samples > 0) part.backward = std::move(backward);
  for (const Account& inner : account.inner) part.parts.push_back(part_of(inner));
  return part;
}

std::vector<Profile::Part> Ledger::parts() const { return part_of(root_).parts; }

}  // namespace tensordict::detail
