// A libcuda.so.1 that has no GPU. cuDNN builds no plan without a driver, and with the toolkit's
// stub it fails to load the compiled kernels. Told that there is no device, it does not load them.

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuDeviceGetCount(int* count) {
  *count = 0;
  return 0;
}

// cuDNN looks up each of these, and gives up if one is missing.
#define WITHOUT_DEVICE(name) \
  int name() { return 100; }  // CUDA_ERROR_NO_DEVICE
WITHOUT_DEVICE(cuCtxGetCurrent)
WITHOUT_DEVICE(cuCtxGetDevice)
WITHOUT_DEVICE(cuCtxGetLimit)
WITHOUT_DEVICE(cuCtxPopCurrent)
WITHOUT_DEVICE(cuCtxPushCurrent)
WITHOUT_DEVICE(cuDeviceGet)
WITHOUT_DEVICE(cuDeviceGetAttribute)
WITHOUT_DEVICE(cuDevicePrimaryCtxRelease)
WITHOUT_DEVICE(cuDevicePrimaryCtxReset)
WITHOUT_DEVICE(cuDevicePrimaryCtxRetain)
WITHOUT_DEVICE(cuDriverGetVersion)
WITHOUT_DEVICE(cuFuncGetAttribute)
WITHOUT_DEVICE(cuFuncSetAttribute)
WITHOUT_DEVICE(cuGetErrorName)
WITHOUT_DEVICE(cuGetErrorString)
WITHOUT_DEVICE(cuInit)
WITHOUT_DEVICE(cuKernelGetAttribute)
WITHOUT_DEVICE(cuKernelGetFunction)
WITHOUT_DEVICE(cuKernelSetAttribute)
WITHOUT_DEVICE(cuLaunchCooperativeKernel)
WITHOUT_DEVICE(cuLaunchKernel)
WITHOUT_DEVICE(cuLaunchKernelEx)
WITHOUT_DEVICE(cuLibraryGetKernel)
WITHOUT_DEVICE(cuLibraryLoadData)
WITHOUT_DEVICE(cuLibraryLoadFromFile)
WITHOUT_DEVICE(cuLibraryUnload)
WITHOUT_DEVICE(cuLinkAddData)
WITHOUT_DEVICE(cuLinkAddData_v2)
WITHOUT_DEVICE(cuLinkAddFile_v2)
WITHOUT_DEVICE(cuLinkComplete)
WITHOUT_DEVICE(cuLinkCreate)
WITHOUT_DEVICE(cuLinkCreate_v2)
WITHOUT_DEVICE(cuLinkDestroy)
WITHOUT_DEVICE(cuMemcpyDtoH_v2)
WITHOUT_DEVICE(cuModuleGetFunction)
WITHOUT_DEVICE(cuModuleGetGlobal_v2)
WITHOUT_DEVICE(cuModuleLoadData)
WITHOUT_DEVICE(cuModuleLoadDataEx)
WITHOUT_DEVICE(cuModuleLoadFatBinary)
WITHOUT_DEVICE(cuModuleUnload)
WITHOUT_DEVICE(cuOccupancyMaxActiveBlocksPerMultiprocessor)
WITHOUT_DEVICE(cuOccupancyMaxPotentialClusterSize)
WITHOUT_DEVICE(cuStreamGetCtx)
WITHOUT_DEVICE(cuStreamSynchronize)
WITHOUT_DEVICE(cuTensorMapEncodeTiled)
}
// NOLINTEND(readability-identifier-naming)
