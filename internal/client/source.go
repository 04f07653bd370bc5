package client

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	defaultPrefetch = 32
	maxPrefetch     = math.MaxUint16 // AMQP's limit
)

// source checks a subscription's config, fills in its defaults and finds its
// queue. A queue that is the consumer's own is reserved in ownQueues.
func (co *consumer) source(cfg messaging.SubscriptionConfig) (src driver.Source, err error) {
	if err := cmp.Or(checkSelector(cfg), checkQueue(cfg, co.cfg), checkHandling(cfg)); err != nil {
		return src, err
	}
	if cfg.Topology, err = co.conn.acceptTopology(cfg.Topology, true); err != nil {
		return src, err
	}
	if cfg.Retry, err = acceptRetry(cfg.Retry); err != nil {
		return src, err
	}
	cfg.Concurrency = cmp.Or(cfg.Concurrency, 1)
	cfg.Prefetch = cmp.Or(cfg.Prefetch, min(max(defaultPrefetch, 2*cfg.Concurrency), maxPrefetch))

	src = driver.Source{Queue: cfg.Queue, Pattern: cfg.Topic, From: cfg.From, Prefetch: cfg.Prefetch, Consumer: co.cfg, Subscription: cfg}
	if cfg.From != "" && cfg.Topic == "" {
		src.Pattern = "#"
	}
	owner := cmp.Or(co.cfg.ID, co.cfg.Name)
	switch {
	case cfg.Existing:
		src.Kind = driver.Existing
	case !isOwn(cfg):
		if cfg.Group != "" {
			src.Queue = deriveQueue("group", cfg.Group, src, 0)
		}
	case cfg.Durable:
		src.Queue = deriveQueue("durable", owner, src, 0)
		if !co.ownQueues.add(src.Queue) {
			return src, validate.Errorf("this consumer already has a Durable subscription with this Topic and From; give each a Group or Queue of its own")
		}
	default:
		src.Kind = driver.Temporary
		owner = cmp.Or(owner, newID())
		for twin := 0; src.Queue == "" || !co.ownQueues.add(src.Queue); twin++ {
			src.Queue = deriveQueue("temp", owner, src, twin)
		}
	}
	return src, nil
}

// isOwn reports whether a subscription's queue is derived for its consumer alone.
func isOwn(cfg messaging.SubscriptionConfig) bool {
	return cfg.Queue == "" && cfg.Group == "" && !validate.HasUnnamedQueue(cfg.Topology)
}

// deriveQueue names a queue, readably and then with a digest that keeps any
// two apart. twin counts earlier subscriptions that are otherwise the same.
// Brokers store these names, so they cannot change.
func deriveQueue(kind, owner string, src driver.Source, twin int) string {
	const maxReadable = 120
	readable := "ferry." + kind + "." + owner + "." + src.Pattern
	if src.From != "" {
		readable += ".from." + src.From
	}
	digest := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s\x00%s\x00%s\x00%d", kind, owner, src.Pattern, src.From, twin))
	return fmt.Sprintf("%s.%x", truncate(readable, maxReadable), digest[:10])
}

// truncate returns at most size bytes of s, as valid UTF-8.
func truncate(s string, size int) string {
	s = strings.ToValidUTF8(s, "\uFFFD")
	if len(s) <= size {
		return s
	}
	return strings.ToValidUTF8(s[:size], "")
}

func checkSelector(cfg messaging.SubscriptionConfig) error {
	if cfg.Topic != "" {
		if err := validate.Pattern(cfg.Topic); err != nil {
			return err
		}
	}
	return cmp.Or(validate.Name("From", cfg.From), validate.Name("Queue", cfg.Queue), validate.Name("Group", cfg.Group))
}

func checkQueue(cfg messaging.SubscriptionConfig, consumer messaging.ConsumerConfig) error {
	selects := cfg.Topic != "" || cfg.From != ""
	unnamed := validate.HasUnnamedQueue(cfg.Topology)
	switch {
	case cfg.Existing && cfg.Queue == "":
		return validate.Errorf("Existing needs the Queue's name")
	case cfg.Existing && (selects || creates(cfg.Topology)):
		return validate.Errorf("Existing declares and binds nothing, so it takes no Topic or From, and only Passive entries in Topology")
	case !selects && !unnamed && cfg.Queue == "":
		return validate.Errorf("the subscription selects nothing; set Topic, From or Queue")
	case cfg.Queue != "" && cfg.Group != "":
		return validate.Errorf("Queue and Group both name the queue; set only one")
	case unnamed && (cfg.Queue != "" || cfg.Group != "" || cfg.Durable):
		return validate.Errorf("the unnamed queue in Topology is the one consumed, and goes with its link, so it takes no Queue, Group or Durable")
	case cfg.Durable && isOwn(cfg) && consumer.Name == "" && consumer.ID == "":
		return validate.Errorf("Durable needs the consumer's Name or ID, by which it finds its queue again")
	}
	return nil
}

// creates reports whether declaring t needs the right to configure.
func creates(t messaging.Topology) bool {
	return len(t.Bindings) > 0 ||
		slices.ContainsFunc(t.Exchanges, func(x messaging.Exchange) bool { return !x.Passive }) ||
		slices.ContainsFunc(t.Queues, func(q messaging.Queue) bool { return !q.Passive })
}

func checkHandling(cfg messaging.SubscriptionConfig) error {
	switch {
	case cfg.Concurrency < 0 || cfg.Concurrency > maxPrefetch:
		return validate.Errorf("Concurrency is %d; it must be between 0 and %d", cfg.Concurrency, maxPrefetch)
	case cfg.Prefetch < 0 || cfg.Prefetch > maxPrefetch:
		return validate.Errorf("Prefetch is %d; it must be between 0 and %d", cfg.Prefetch, maxPrefetch)
	}
	return validate.Duration("AckTimeout", cfg.AckTimeout)
}
