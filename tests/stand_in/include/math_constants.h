#define CUDART_INF_F HUGE_VALF
#define CUDART_INF HUGE_VAL
#define CUDART_NAN_F nanf("")
#define CUDART_NAN nan("")
