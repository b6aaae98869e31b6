"""A workload's first job in scikit-learn, which has no dropout."""

import sys
import time

from sklearn import metrics
from sklearn.neural_network import MLPClassifier, MLPRegressor
from threadpoolctl import threadpool_limits
from workload import choose_thread_count, load_workload, print_result

workload, x, y = load_workload(sys.argv[1])
x, y = x[: workload.train_row_count], y[: workload.train_row_count].ravel()
model = (MLPClassifier if workload.output_count > 1 else MLPRegressor)(
    hidden_layer_sizes=workload.shapes[0],
    activation=workload.activation.replace("sigmoid", "logistic"),
    batch_size=workload.batch_size,
    learning_rate_init=workload.learning_rates[0],
    max_iter=workload.epoch_count,
    n_iter_no_change=workload.epoch_count,
    random_state=0,
)
start_time = time.perf_counter()
with threadpool_limits(choose_thread_count(workload)):
    model.fit(x, y)
seconds = (time.perf_counter() - start_time) * (workload.epoch_count - 1) / workload.epoch_count
if workload.output_count > 1:
    print_result([metrics.log_loss(y, model.predict_proba(x))], seconds)
else:
    print_result([metrics.mean_squared_error(y, model.predict(x))], seconds)
