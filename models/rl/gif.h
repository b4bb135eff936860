#pragma once

#include <tensordict/core/io/files.h>

struct GifFileType;

namespace tensordict::rl::internal {

/// An animation that goes to the disk picture by picture, and appears at its path only once it is whole.
class GifWriter {
 public:
  /// Throws ConfigError in a build without giflib, and IoError if the file cannot be made.
  GifWriter(const std::filesystem::path& path, double pictures_per_second);
  GifWriter(const GifWriter&) = delete;
  GifWriter& operator=(const GifWriter&) = delete;
  ~GifWriter();

  /// uint8, [height, width, 3], and of the first one's size.
  void add(const at::Tensor& picture);
  /// Completes the file,
  void finish();
  /// and puts it at its path.
  void publish() { scratch_.publish(); }

 private:
  void begin(int width, int height);
  void check(int status);
  void flush();

  detail::Scratch scratch_;
  detail::FileWriter file_;
  std::string bytes_;  // of the present picture
  GifFileType* gif_ = nullptr;
  double seconds_each_;
  int64_t pictures_ = 0;
};

}  // namespace tensordict::rl::internal
