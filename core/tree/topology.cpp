#include <tensordict/core/support/hash.h>
#include <tensordict/core/tree/topology.h>

#include <algorithm>

namespace tensordict::detail {

Topology::Topology() : links_(1), stamps_(1) {}

Topology::Topology(const std::vector<std::uint32_t>& generations, Row root)
    : links_(generations.size()), stamps_(generations), root_(root) {
  for (std::uint32_t& stamp : stamps_) stamp |= kFree;
  stamps_[root] &= ~kFree;
}

void Topology::reserve(int64_t rows) {
  links_.reserve(rows);
  stamps_.reserve(rows);
}

std::size_t Topology::bytes() const {
  return links_.capacity() * sizeof(Link) + stamps_.capacity() * sizeof(stamps_[0]) + table_.capacity() * sizeof(Row);
}

Row Topology::find_packed(Row parent, PackedLabel label) const {
  if (links_[parent].wide) return table_[slot_of(parent, label)];
  Row child = first_child(parent);
  while (child != kNoRow && !links_[child].has(label)) child = next_sibling(child);
  return child;
}

Row Topology::add(Row parent, const Label& label) {
  Row row = first_free_;
  if (row != kNoRow) {
    first_free_ = links_[row].next;
  } else {
    row = static_cast<Row>(links_.size());
    links_.emplace_back();
    stamps_.push_back(0);
  }
  add_at(row, parent, label);
  return row;
}

void Topology::add_at(Row row, Row parent, const Label& label) {
  const PackedLabel packed = pool_.acquire(label);
  Link& above = links_[parent];
  links_[row] = {.code = packed.code, .parent = parent, .previous = row, .level = above.level + 1, .sort = packed.sort};
  stamps_[row] &= ~kFree;
  ++size_;
  if (above.first_child == kNoRow) {
    above.first_child = row;
  } else {
    const Row last = std::exchange(links_[above.first_child].previous, row);
    links_[last].next = row;
    links_[row].previous = last;
  }
  if (above.wide) {
    enter_in_table(row);
  } else if (has_many_children(parent)) {
    above.wide = true;
    for (Row child = above.first_child; child != kNoRow; child = next_sibling(child)) enter_in_table(child);
  }
}

void Topology::find_free_rows() {
  has_freed_ = std::ranges::any_of(stamps_, [](std::uint32_t stamp) { return stamp != 0; });
  for (auto row = static_cast<Row>(rows_touched() - 1); row >= 0; --row) {
    if ((stamps_[row] & kFree) != 0) links_[row].next = std::exchange(first_free_, row);
  }
}

void Topology::erase(Row top) {
  unlink(top);
  free_subtree(top);
}

void Topology::reroot(Row row) {
  if (row == root_) return;
  unlink(row);
  free_subtree(std::exchange(root_, row));
}

bool Topology::has_many_children(Row parent) const {
  int count = 0;
  for (Row child = first_child(parent); child != kNoRow; child = next_sibling(child)) ++count;
  return count > kScanned;
}

void Topology::unlink(Row row) {
  Link& link = links_[row];
  Link& above = links_[link.parent];
  if (above.wide) remove_from_table(row);
  links_[link.next != kNoRow ? link.next : above.first_child].previous = link.previous;
  (above.first_child == row ? above.first_child : links_[link.previous].next) = link.next;
  if (above.first_child == kNoRow) above.wide = false;
  pool_.release(link.label());
  link = {.first_child = link.first_child, .level = link.level, .wide = link.wide};
}

void Topology::free_subtree(Row top) {
  for (Row row = top; row != kNoRow;) {
    while (first_child(row) != kNoRow) row = first_child(row);
    const Row above = parent(row);
    if (above != kNoRow) unlink(row);
    stamps_[row] = (stamps_[row] + 1) | kFree;
    has_freed_ = true;
    links_[row].next = std::exchange(first_free_, row);
    --size_;
    row = above;
  }
}

std::size_t Topology::home_of(Row parent, PackedLabel label) const {
  const std::uint64_t key =
      static_cast<std::uint64_t>(label.code) + static_cast<std::uint64_t>(parent) * 0x9e3779b97f4a7c15;
  return mix_bits(key) & (table_.size() - 1);
}

std::size_t Topology::slot_of(Row parent, PackedLabel label) const {
  std::size_t slot = home_of(parent, label);
  while (table_[slot] != kNoRow && (links_[table_[slot]].parent != parent || packed_label(table_[slot]) != label)) {
    slot = (slot + 1) & (table_.size() - 1);
  }
  return slot;
}

void Topology::enter_in_table(Row row) {
  const auto place = [this](Row child) {
    std::size_t slot = home_of(parent(child), packed_label(child));
    while (table_[slot] != kNoRow) slot = (slot + 1) & (table_.size() - 1);
    table_[slot] = child;
  };
  if (2 * (table_size_ + 1) > table_.size()) {
    const std::size_t slots = std::max<std::size_t>(2 * table_.size(), 64);
    for (const Row child : std::exchange(table_, std::vector<Row>(slots, kNoRow))) {
      if (child != kNoRow) place(child);
    }
  }
  place(row);
  ++table_size_;
}

void Topology::remove_from_table(Row row) {
  const std::size_t mask = table_.size() - 1;
  std::size_t hole = slot_of(parent(row), packed_label(row));
  // Later entries of the run move up, unless that would put one before its home.
  for (std::size_t slot = (hole + 1) & mask; table_[slot] != kNoRow; slot = (slot + 1) & mask) {
    const std::size_t home = home_of(parent(table_[slot]), packed_label(table_[slot]));
    if (((slot - home) & mask) < ((slot - hole) & mask)) continue;
    table_[hole] = table_[slot];
    hole = slot;
  }
  table_[hole] = kNoRow;
  --table_size_;
}

}  // namespace tensordict::detail
