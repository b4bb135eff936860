#include <tensordict/core/storage/entry_table.h>

#include <algorithm>
#include <bit>

namespace tensordict::detail {

Entry EntryTable::take(std::size_t place) {
  Entry entry = std::move(slots_[place]);
  slots_[place].name.clear();
  ++holes_;
  return entry;
}

void EntryTable::restore(std::size_t place, Entry entry) {
  slots_[place] = std::move(entry);
  --holes_;
  if (!index_.empty()) enter(place);
}

void EntryTable::rename(std::size_t place, std::string name) {
  slots_[place].name = std::move(name);
  if (!index_.empty()) enter(place);
}

void EntryTable::compact() noexcept {
  std::erase_if(slots_, [](const Entry& entry) { return entry.name.empty(); });
  holes_ = 0;
  // Only ever smaller, so nothing is allocated.
  index_.resize(slots_.size() > kScanned ? std::min(index_.size(), std::bit_ceil(4 * slots_.size())) : 0);
  if (!index_.empty()) fill_index();
}

std::size_t EntryTable::look_up(const std::string& name) const {
  const std::size_t mask = index_.size() - 1;
  for (std::size_t slot = std::hash<std::string>()(name) & mask; index_[slot] != kUnused; slot = (slot + 1) & mask) {
    if (const std::size_t place = index_[slot]; place < slots_.size() && is_named(slots_[place], name)) return place;
  }
  return kMissing;
}

void EntryTable::enter(std::size_t place) {
  if (2 * (std::size_t{indexed_} + 1) > index_.size()) {
    build_index(2 * size());
  } else {
    insert(place);
  }
}

void EntryTable::build_index(std::size_t room) {
  index_.resize(std::bit_ceil(2 * std::max(room, size())));
  fill_index();
}

void EntryTable::fill_index() {
  std::ranges::fill(index_, kUnused);
  indexed_ = 0;
  for (const Entry& entry : *this) insert(place_of(entry));
}

void EntryTable::insert(std::size_t place) {
  const std::size_t mask = index_.size() - 1;
  std::size_t slot = std::hash<std::string>()(slots_[place].name) & mask;
  // A name that comes and goes would otherwise lengthen its own run of slots each time.
  while (index_[slot] != kUnused && index_[slot] != place && index_[slot] < slots_.size() &&
         !slots_[index_[slot]].name.empty()) {
    slot = (slot + 1) & mask;
  }
  if (index_[slot] == kUnused) ++indexed_;
  index_[slot] = static_cast<std::uint32_t>(place);
}

}  // namespace tensordict::detail
