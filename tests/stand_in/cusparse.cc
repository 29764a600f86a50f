// The part of cuSPARSE's generic API that the baseline calls, on the host, with the types of cusparse.h.
// Like the real one it lacks some algorithms, and needs its buffer. CSR_ALG3 of SpMM gives a wrong result.
#include <cstddef>
#include <cstdint>

namespace {
enum { kInvalidValue = 3, kNotSupported = 10 };
enum { kFloat = 0, kDouble = 1, kHalf = 2, kBfloat = 14 };
enum { kIndex32 = 2, kRowMajor = 2, kSpmmCooAlg1 = 1, kSpmmCsrAlg3 = 12 };
constexpr size_t kBuffer = 64;

struct Numbers {
  void* data;
  int type;

  double get(int64_t n) const {
    if (type == kDouble) return static_cast<double*>(data)[n];
    return type == kHalf ? float(static_cast<_Float16*>(data)[n]) : static_cast<float*>(data)[n];
  }
  void set(int64_t n, double value) const {
    if (type == kDouble) static_cast<double*>(data)[n] = value;
    if (type == kFloat) static_cast<float*>(data)[n] = value;
    if (type == kHalf) static_cast<_Float16*>(data)[n] = value;
  }
};

struct Dense {
  int64_t rows, cols, ld;
  Numbers values;
};

struct Sparse {
  int64_t rows, cols, nnz;
  int *offsets, *entry_rows, *columns;
  Numbers values;

  bool is_in(int64_t entry, int64_t row) const {
    return offsets ? entry < offsets[row + 1] : entry < nnz && entry_rows[entry] == row;
  }
};

int check(void* alpha, void* beta, int type, int compute, void* buffer) {
  if (type == kBfloat || compute != (type == kDouble ? kDouble : kFloat)) return kNotSupported;
  return buffer && Numbers{alpha, compute}.get(0) == 1 && Numbers{beta, compute}.get(0) == 0 ? 0 : kInvalidValue;
}

template <class T>
int make(T** descriptor, T value, bool is_valid) {
  *descriptor = new T(value);
  return is_valid ? 0 : kInvalidValue;
}

int buffer_size(size_t* size) {
  *size = kBuffer;
  return 0;
}
}  // namespace

extern "C" {
int cusparseCreate(void**) { return 0; }
int cusparseCreateCsr(Sparse** A, int64_t rows, int64_t cols, int64_t nnz, int* offsets, int* columns, void* values,
                      int offset_type, int index_type, int base, int type) {
  return make(A, {rows, cols, nnz, offsets, nullptr, columns, {values, type}}, offset_type == kIndex32 && index_type == kIndex32 && !base);
}
int cusparseCreateCoo(Sparse** A, int64_t rows, int64_t cols, int64_t nnz, int* entry_rows, int* columns, void* values,
                      int index_type, int base, int type) {
  return make(A, {rows, cols, nnz, nullptr, entry_rows, columns, {values, type}}, index_type == kIndex32 && !base);
}
int cusparseCreateDnVec(Dense** x, int64_t size, void* values, int type) { return make(x, {size, 1, 1, {values, type}}, true); }
int cusparseCreateDnMat(Dense** X, int64_t rows, int64_t cols, int64_t ld, void* values, int type, int order) {
  return make(X, {rows, cols, ld, {values, type}}, order == kRowMajor && ld >= cols);
}
int cusparseDestroySpMat(Sparse* A) { return delete A, 0; }
int cusparseDestroyDnVec(Dense* x) { return delete x, 0; }
int cusparseDestroyDnMat(Dense* X) { return delete X, 0; }

int cusparseSpMM(void*, int op_a, int op_b, void* alpha, Sparse* A, Dense* X, void* beta, Dense* Y, int compute, int algorithm, void* buffer) {
  if (int status = check(alpha, beta, A->values.type, compute, buffer)) return status;
  if (op_a || op_b || A->cols != X->rows || A->rows != Y->rows || X->cols != Y->cols) return kInvalidValue;
  if (algorithm == kSpmmCooAlg1) return kNotSupported;
  for (int64_t k = 0; k < X->cols && algorithm != kSpmmCsrAlg3; k++)
    for (int64_t row = 0, n = 0; row < A->rows; row++) {
      double sum = 0;
      for (; A->is_in(n, row); n++) sum += A->values.get(n) * X->values.get(A->columns[n] * X->ld + k);
      Y->values.set(row * Y->ld + k, sum);
    }
  return 0;
}

int cusparseSpMV(void* handle, int op, void* alpha, Sparse* A, Dense* x, void* beta, Dense* y, int compute, int, void* buffer) {
  return cusparseSpMM(handle, op, 0, alpha, A, x, beta, y, compute, 0, buffer);
}

int cusparseSDDMM(void*, int op_a, int op_b, void* alpha, Dense* U, Dense* V, void* beta, Sparse* C, int compute, int, void* buffer) {
  if (int status = check(alpha, beta, C->values.type, compute, buffer)) return status;
  if (op_a || op_b != 1 || U->rows != C->rows || V->rows != C->cols || U->cols != V->cols) return kInvalidValue;
  for (int64_t row = 0, n = 0; row < C->rows; row++)
    for (; C->is_in(n, row); n++) {
      double sum = 0;
      for (int64_t k = 0; k < U->cols; k++) sum += U->values.get(row * U->ld + k) * V->values.get(C->columns[n] * V->ld + k);
      C->values.set(n, sum);
    }
  return 0;
}

int cusparseSpMV_bufferSize(void*, int, void*, Sparse*, Dense*, void*, Dense*, int, int, size_t* size) { return buffer_size(size); }
int cusparseSpMM_bufferSize(void*, int, int, void*, Sparse*, Dense*, void*, Dense*, int, int, size_t* size) { return buffer_size(size); }
int cusparseSDDMM_bufferSize(void*, int, int, void*, Dense*, Dense*, void*, Sparse*, int, int, size_t* size) { return buffer_size(size); }
int cusparseSpMV_preprocess() { return 0; }
int cusparseSpMM_preprocess() { return 0; }
int cusparseSDDMM_preprocess() { return 0; }
}
