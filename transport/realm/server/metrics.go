package server

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/ferrymq/ferry/internal/broker"
)

// A reason is why something was refused. It is a metric's label.
type reason string

const (
	reasonAuthTimeout   reason = "auth_timeout"
	reasonConnections   reason = "connections"
	reasonCredentials   reason = "credentials"
	reasonDepth         reason = "depth"
	reasonMalformed     reason = "malformed"
	reasonNames         reason = "names"
	reasonOrigin        reason = "origin"
	reasonRealms        reason = "realms"
	reasonRole          reason = "role"
	reasonSize          reason = "size"
	reasonSlow          reason = "slow_consumer"
	reasonSubscriptions reason = "subscriptions"
)

// metrics have no label that clients choose but the realm, which is bounded.
type metrics struct {
	registry    *prometheus.Registry
	connections prometheus.Counter
	refusals    *prometheus.CounterVec
}

func newMetrics(s *Server) *metrics {
	m := &metrics{
		registry:    prometheus.NewRegistry(),
		connections: prometheus.NewCounter(prometheus.CounterOpts{Name: "ferry_connections_total", Help: "Connections accepted."}),
		refusals:    prometheus.NewCounterVec(prometheus.CounterOpts{Name: "ferry_refusals_total", Help: "Requests and connections refused."}, []string{"reason"}),
	}
	current := prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "ferry_connections_current", Help: "Open connections."},
		func() float64 { return float64(s.connectionCount()) })
	m.registry.MustRegister(m.connections, m.refusals, current, realmCollector{s},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

func (s *Server) refused(why reason) { s.metrics.refusals.WithLabelValues(string(why)).Inc() }

type realmMetric struct {
	desc  *prometheus.Desc
	kind  prometheus.ValueType
	value func(*realm, broker.Stats) float64
}

func perRealm[N int | uint64](kind prometheus.ValueType, name, help string, value func(*realm, broker.Stats) N) realmMetric {
	desc := prometheus.NewDesc("ferry_"+name, help, []string{"realm"}, nil)
	return realmMetric{desc, kind, func(r *realm, st broker.Stats) float64 { return float64(value(r, st)) }}
}

const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue

var realmMetrics = []realmMetric{
	perRealm(counter, "messages_produced_total", "Messages received from publishers.", func(r *realm, _ broker.Stats) uint64 { return r.produced.Load() }),
	perRealm(counter, "messages_delivered_total", "Messages sent to consumers, repeats included.", func(r *realm, _ broker.Stats) uint64 { return r.delivered.Load() }),
	perRealm(counter, "messages_acked_total", "Queued messages acknowledged.", func(_ *realm, st broker.Stats) uint64 { return st.Acked }),
	perRealm(counter, "messages_retried_total", "Retries scheduled.", func(_ *realm, st broker.Stats) uint64 { return st.Retried }),
	perRealm(counter, "messages_expired_total", "Queued messages that outlived their TTL.", func(_ *realm, st broker.Stats) uint64 { return st.Expired }),
	perRealm(counter, "messages_dlq_total", "Messages that became dead letters.", func(_ *realm, st broker.Stats) uint64 { return st.DeadLettered }),
	perRealm(counter, "ack_timeout_total", "Deliveries that a tyo-mq client did not acknowledge in time.", func(r *realm, _ broker.Stats) uint64 { return r.ackTimeouts.Load() }),
	perRealm(gauge, "messages_ready", "Messages waiting for a consumer.", func(_ *realm, st broker.Stats) int { return st.Ready }),
	perRealm(gauge, "messages_unacked", "Messages that consumers hold.", func(_ *realm, st broker.Stats) int { return st.Unsettled }),
	perRealm(gauge, "messages_retrying", "Messages waiting for a retry.", func(_ *realm, st broker.Stats) int { return st.Waiting }),
	perRealm(gauge, "dead_letters", "Dead letters kept.", func(_ *realm, st broker.Stats) int { return st.DeadLetters }),
	perRealm(gauge, "queues", "Queues.", func(_ *realm, st broker.Stats) int { return st.Queues }),
	perRealm(gauge, "blocked", "1 while the realm refuses publishes, as it cannot write to the store.", func(_ *realm, st broker.Stats) int { return min(len(st.Blocked), 1) }),
}

type realmCollector struct{ server *Server }

func (realmCollector) Describe(descs chan<- *prometheus.Desc) {
	for _, m := range realmMetrics {
		descs <- m.desc
	}
}

func (c realmCollector) Collect(out chan<- prometheus.Metric) {
	for _, r := range c.server.openRealms() {
		stats := r.broker.Stats()
		for _, m := range realmMetrics {
			out <- prometheus.MustNewConstMetric(m.desc, m.kind, m.value(r, stats), r.name)
		}
	}
}
