//go:build chaos && unix

package faulttest

import (
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
)

func TestChaosCluster(t *testing.T) {
	s := startClusterScene(t, "")
	s.surviveKill("the connected node killed", s.connectedNode())

	leader := s.leader()
	if leader == s.connectedNode() {
		leader = s.other(leader)
		s.moveLeader(leader)
	}
	s.surviveKill("the queue's leader killed", leader)

	for _, node := range s.cluster.Nodes {
		s.vhost.Node = s.other(node)
		check(t, node.Stop())
		s.awaitProgress(100)
		check(t, node.Start())
		s.awaitReplicas(node)
	}
	t.Log("every node restarted in turn:")
	s.finish()
}

// A host that loses power or its network closes no socket, so the client and
// the other nodes each have to time it out.
func TestChaosClusterNodeFallsSilent(t *testing.T) {
	s := startClusterScene(t, "?heartbeat=10")
	s.awaitProgress(1000)
	victim := s.connectedNode()
	s.vhost.Node = s.other(victim)
	s.events.expect(t, messaging.EventConnected, func() { check(t, syscall.Kill(victim.PID(), syscall.SIGSTOP)) })
	eventually(t, func() error { return s.vhost.Node.Eval(nil, `1 = length(nodes())`) })
	s.awaitProgress(1000)
	s.drain()
	t.Log("the connected node silent:", s.ledger.figures())

	victim.Kill()
	check(t, victim.Start())
	s.startLoad()
	s.finish()
}

// clusterScene looks at the cluster through whichever node is up.
type clusterScene struct {
	cluster *rabbittest.Cluster
	*scene
}

func startClusterScene(t *testing.T, query string) clusterScene {
	t.Helper()
	cluster := rabbittest.StartCluster(t, 3, rabbittest.Options{})
	version, err := cluster.Nodes[0].Version()
	check(t, err)
	t.Log("RabbitMQ", version)
	// With this delay, hundreds of retries are waiting whenever a node dies.
	return clusterScene{cluster, startScene(t, setup{
		vhost: cluster.Nodes[0].DefaultVhost(), addrs: cluster.Addrs(), query: query, retryDelay: 3 * time.Second, publishers: 4,
	})}
}

// surviveKill requires everything confirmed, waiting retries included, to be
// handled, and the consumer's name to be seen, while victim is still down.
func (s clusterScene) surviveKill(what string, victim *rabbittest.Node) {
	s.t.Helper()
	s.awaitProgress(1000)
	s.vhost.Node = s.other(victim)
	victim.Kill()
	s.awaitProgress(1000)
	s.drain()
	s.t.Logf("%s: %s", what, s.ledger.figures())
	s.awaitName()
	check(s.t, victim.Start())
	s.awaitReplicas(victim)
	s.startLoad()
}

func (s clusterScene) named(name string) *rabbittest.Node {
	return s.cluster.Nodes[slices.IndexFunc(s.cluster.Nodes, func(n *rabbittest.Node) bool { return n.Name() == name })]
}

func (s clusterScene) other(than *rabbittest.Node) *rabbittest.Node {
	return s.cluster.Nodes[(slices.Index(s.cluster.Nodes, than)+1)%len(s.cluster.Nodes)]
}

func (s clusterScene) connectedNode() *rabbittest.Node {
	s.t.Helper()
	connections, err := s.vhost.Connections()
	check(s.t, err)
	return s.named(connections[0].Node)
}

// leader is the node that leads the work queue.
func (s clusterScene) leader() *rabbittest.Node {
	s.t.Helper()
	var queues []rabbittest.Queue
	eventually(s.t, func() (err error) {
		queues, err = s.vhost.Queues()
		return err
	})
	return s.named(queues[slices.IndexFunc(queues, func(q rabbittest.Queue) bool { return q.Name == jobsQueue })].Leader)
}

func (s clusterScene) moveLeader(to *rabbittest.Node) {
	s.t.Helper()
	eventually(s.t, func() error {
		if s.leader() == to {
			return nil
		}
		return errors.Join(errors.New("the queue's leader has not moved"), to.Eval(nil, `
			{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(%s, queue, %s)),
			rabbit_quorum_queue:transfer_leadership(Q, node()), ok`, s.vhost.Name, jobsQueue))
	})
}

// awaitReplicas waits, as an operator does between nodes, until node has
// rejoined each queue that has a replica on it.
func (s clusterScene) awaitReplicas(node *rabbittest.Node) {
	s.t.Helper()
	eventually(s.t, func() error {
		return node.Eval(nil, `[{ok, _, _} = ra:members({element(1, amqqueue:get_pid(Q)), node()})
			|| Q <- rabbit_amqqueue:list(), lists:member(node(), maps:get(nodes, amqqueue:get_type_state(Q), []))], ok`)
	})
}
