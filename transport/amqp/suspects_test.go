package amqp

import (
	"testing"

	"github.com/rabbitmq/amqp091-go"
)

func TestReturnsAreCountedAsEachVersionReportsThem(t *testing.T) {
	for name, c := range map[string]struct {
		redelivered bool
		headers     Table
		want        int
	}{
		"up to 4.2":             {true, Table{"x-delivery-count": int64(3)}, 3},
		"timeouts from 4.3":     {true, Table{"x-delivery-count": int64(1), "x-acquired-count": int64(4)}, 4},
		"written by the sender": {false, Table{"x-delivery-count": int64(9), "x-acquired-count": int64(9)}, 0},
	} {
		if got := returnsOf(&amqp091.Delivery{Redelivered: c.redelivered, Headers: c.headers}); got != c.want {
			t.Errorf("%s: got %d returns, want %d", name, got, c.want)
		}
	}
}
