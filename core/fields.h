#pragma once

// Structs as tensordicts. A member is a tensor, a std::vector<std::string> of texts, a TensorDict, another such struct,
// or a std::optional of one of these.

#include <tensordict/core/tensordict.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

/// Lists the members of a struct that are entries, under their own names. It stands beside the struct, in its
/// namespace.
#define TENSORDICT_FIELDS(Type, ...)                                             \
  [[maybe_unused]] constexpr auto tensordict_fields(const Type* /*record*/) {    \
    return std::tuple{TENSORDICT_RESCAN(TENSORDICT_MEMBERS(Type, __VA_ARGS__))}; \
  }                                                                              \
  static_assert(true)

// A macro cannot call itself, so each member leaves a call for the next scan. There are enough for 80 members.
#define TENSORDICT_MEMBERS(Type, member, ...) \
  ::tensordict::detail::Member{               \
      #member, &Type::member} __VA_OPT__(, TENSORDICT_MORE_MEMBERS TENSORDICT_LATER(Type, __VA_ARGS__))
#define TENSORDICT_MORE_MEMBERS() TENSORDICT_MEMBERS
#define TENSORDICT_LATER ()
#define TENSORDICT_RESCAN(...) \
  TENSORDICT_SCAN_16(TENSORDICT_SCAN_16(TENSORDICT_SCAN_16(TENSORDICT_SCAN_16(__VA_ARGS__))))
#define TENSORDICT_SCAN_16(...) TENSORDICT_SCAN_4(TENSORDICT_SCAN_4(TENSORDICT_SCAN_4(TENSORDICT_SCAN_4(__VA_ARGS__))))
#define TENSORDICT_SCAN_4(...) TENSORDICT_SCAN(TENSORDICT_SCAN(TENSORDICT_SCAN(TENSORDICT_SCAN(__VA_ARGS__))))
#define TENSORDICT_SCAN(...) __VA_ARGS__

namespace tensordict {
namespace detail {

template <class Record, class T>
struct Member {
  constexpr Member(const char* its_name, T Record::* its_place) : name(its_name), place(its_place) {}

  const char* name;
  T Record::* place;
};

template <class T>
concept HasFields = requires(const T* record) { tensordict_fields(record); };

/// Calls `visit` with the name and the value of each member.
template <class Record, class Visitor>
void for_each_member(Record& record, const Visitor& visit) {
  std::apply([&](const auto&... members) { (visit(members.name, record.*members.place), ...); },
             tensordict_fields(&record));
}

template <class T>
void set_member(TensorDict& td, const Key& key, const T& member) {
  if constexpr (HasFields<T>) {
    td.set(key, td.empty());
    for_each_member(member, [&](const char* name, const auto& inner) { set_member(td, key / name, inner); });
  } else if constexpr (requires { member.has_value(); }) {
    if (member) set_member(td, key, *member);
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    td.set(key, Texts(member));
  } else {
    td.set(key, member);
  }
}

template <class T>
T get_member(const TensorDict& td, const Key& key) {
  if constexpr (HasFields<T>) {
    T record{};
    for_each_member(record, [&]<class U>(const char* name, U& inner) { inner = get_member<U>(td, key / name); });
    return record;
  } else if constexpr (requires(T member) { member.has_value(); }) {
    return td.contains(key) ? T(get_member<typename T::value_type>(td, key)) : std::nullopt;
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    return td.get_texts(key);
  } else if constexpr (std::is_same_v<T, TensorDict>) {
    return td.get_tensordict(key);
  } else {
    return td.get(key);
  }
}

}  // namespace detail

/// Shares the tensors of a struct that has `TENSORDICT_FIELDS`. An empty optional gives no entry.
template <detail::HasFields Record>
TensorDict to_tensordict(const Record& record, at::IntArrayRef batch_size) {
  TensorDict td({}, batch_size);
  detail::for_each_member(record, [&](const char* name, const auto& member) { detail::set_member(td, name, member); });
  return td;
}

template <class T>
T TensorDict::as() const {
  static_assert(detail::HasFields<T>, "list the struct's members with TENSORDICT_FIELDS");
  T record{};
  detail::for_each_member(record,
                          [&]<class U>(const char* name, U& member) { member = detail::get_member<U>(*this, name); });
  return record;
}

}  // namespace tensordict
