package amqp_test

import (
	"sync/atomic"
	"testing"

	"github.com/ferrymq/ferry/messaging"
)

// A full queue stands in for that of a holder whose node is down.
func TestWatchSeesPastAHolderThatNacks(t *testing.T) {
	v := newVhost(t)
	declareFull(t, v, "stranded")
	check(t, rawChannel(t, v.URL()).QueueBind("stranded", "ferry.producer.source", "amq.direct", false, nil))
	c := connect(t, v.URL())
	holder, err := c.Publisher(t.Context(), messaging.PublisherConfig{Name: "source"})
	check(t, err)

	var online atomic.Bool
	stop, err := connect(t, v.URL()).Watch(t.Context(), messaging.RoleProducer, "source", online.Store)
	check(t, err)
	eventually(t, "online", true, online.Load)
	check(t, holder.Close(t.Context()))
	eventually(t, "online after Close", false, online.Load)
	_, err = c.Publisher(t.Context(), messaging.PublisherConfig{Name: "source"})
	check(t, err)
	eventually(t, "online again", true, online.Load)

	queues := len(queueNames(t, v, ""))
	stop()
	eventually(t, "the queues after the watch", queues-1, func() int { return len(queueNames(t, v, "")) })
}
