/* Stands for this folder in a build without the CUDA toolkit. */
#include "backend/backend.h"

hr_backend *hr_cuda_backend(const hr_geometry *geometry, hr_store *store,
                            const hr_backend_options *options, hr_error *err) {
    (void)geometry, (void)store, (void)options;
    hr_set_error(err, HR_ERROR_DEVICE,
                 "this build has no CUDA back end, since nvcc was missing when it was made");
    return NULL;
}
