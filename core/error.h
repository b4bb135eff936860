#pragma once

#include <stdexcept>

namespace tensordict {

/// The base of everything this library throws. After any of these, the operation has changed nothing.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A key is missing, taken, or names the wrong sort of entry.
struct KeyError : Error {
  using Error::Error;
};

/// A shape or batch size does not fit.
struct ShapeError : Error {
  using Error::Error;
};

/// An index or a dimension is out of range.
struct IndexError : Error {
  using Error::Error;
};

/// A dtype, device or kind does not fit.
struct TypeError : Error {
  using Error::Error;
};

/// The keys of a locked tensordict would change.
struct LockedError : Error {
  using Error::Error;
};

/// A node is missing or erased, or the tree is full.
struct TreeError : Error {
  using Error::Error;
};

/// A file cannot be read or written, or is damaged.
struct IoError : Error {
  using Error::Error;
};

/// A config or an option is wrong. The message starts with `file:line:column` where there is one.
struct ConfigError : Error {
  using Error::Error;
};

}  // namespace tensordict
