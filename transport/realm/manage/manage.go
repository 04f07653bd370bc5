// Package manage administers who may use a realm server: requests for access,
// tokens and realm keys. Its commands are signed, so the secret that authorises
// them never crosses the network.
//
// Errors wrap messaging.ErrUnauthorized, ErrNotFound or ErrInvalid where the
// server's answer means one of those.
package manage

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
)

// A Config says which server to manage, and on whose authority.
type Config struct {
	// URL is realm[s]://[secret@]host[:port][/realm]. Without a realm, listings
	// cover all that the secret manages, and the rest acts on "default".
	URL string
	// Secret is an admin token or a realm's manager key. It replaces the URL's.
	// Ask needs none.
	Secret string
	TLS    *tls.Config
}

// A Client sends commands, each on a connection of its own. It holds nothing
// open, and is safe for concurrent use. A command with no deadline gets 30 s.
type Client struct {
	endpoint *endpoint.Endpoint
	secret   string
}

// New checks cfg. It does not dial.
func New(cfg Config) (*Client, error) {
	rawURL := strings.TrimSpace(cfg.URL)
	if scheme, rest, ok := strings.Cut(rawURL, "://"); ok {
		rawURL = strings.ToLower(scheme) + "://" + rest
	}
	e, err := endpoint.Parse(rawURL, driver.Options{TLS: cfg.TLS})
	if err != nil {
		return nil, err
	}
	token, err := e.Token(context.Background())
	return &Client{endpoint: e, secret: cmp.Or(strings.TrimSpace(cfg.Secret), token)}, err
}

// Realm is the realm that the client acts on.
func (c *Client) Realm() string { return cmp.Or(c.endpoint.Realm, "default") }

// A Holder says whose a token is.
type Holder struct {
	// Role is producer, consumer, both (the default) or manager.
	Role       string `json:"role,omitempty"`
	ClientID   string `json:"client_id,omitempty"`
	ClientName string `json:"client_name,omitempty"`
}

// A Token describes a token that the server knows.
type Token struct {
	Holder
	Realm string `json:"realm"`
	Hash  string `json:"token_hash"` // SHA-256, in hexadecimal
}

// Issue makes a token for the realm. The server stores only its hash, so it
// cannot be shown again.
func (c *Client) Issue(ctx context.Context, h Holder) (token string, err error) {
	token = newToken()
	body := struct {
		Command string `json:"command"`
		Token
	}{"issue_token", Token{h, c.Realm(), hashOf(token)}}
	if err := c.command(ctx, managementEvent, body, nil); err != nil {
		return "", fmt.Errorf("issue a token: %w", err)
	}
	return token, nil
}

// Tokens lists the configured, issued and approved tokens. It needs an admin token.
func (c *Client) Tokens(ctx context.Context) ([]Token, error) {
	var reply struct{ Settings struct{ Tokens []Token } }
	if err := c.command(ctx, managementEvent, object{"command": "get"}, &reply); err != nil {
		return nil, fmt.Errorf("list tokens: %w", err)
	}
	var tokens []Token
	for _, t := range reply.Settings.Tokens {
		if c.endpoint.Realm == "" || t.Realm == c.endpoint.Realm {
			tokens = append(tokens, t)
		}
	}
	return tokens, nil
}

// A Revocation names tokens in one of three ways.
type Revocation struct {
	Token    string // the token itself, a JWT included; it is sent as it is
	Hash     string // its Token.Hash
	ClientID string // all of that client's in the realm
	// AllowAdmin permits revoking an admin token.
	AllowAdmin bool
}

// Revoke refuses tokens from now on, and closes the connections that use them.
// It needs an admin token.
func (c *Client) Revoke(ctx context.Context, r Revocation) error {
	body := object{"command": "revoke_token", "realm": c.Realm(), "allow_admin": r.AllowAdmin}
	named := 0
	for field, value := range map[string]string{"token": r.Token, "token_hash": r.Hash, "client_id": r.ClientID} {
		if value = strings.TrimSpace(value); value != "" {
			body[field] = value
			named++
		}
	}
	if named != 1 {
		return fmt.Errorf("revoke: %w: give one of a token, its hash and a client id", messaging.ErrInvalid)
	}
	if err := c.command(ctx, managementEvent, body, nil); err != nil {
		return fmt.Errorf("revoke: %w", err)
	}
	return nil
}

// SetKey replaces the realm's pre-shared key, and closes the connections that
// came in with the old one. With an empty key, only tokens admit consumers.
func (c *Client) SetKey(ctx context.Context, key string) error {
	if err := c.command(ctx, managementEvent, object{"command": "set_realm_key", "realm": c.Realm(), "key": key}, nil); err != nil {
		return fmt.Errorf("set the key of realm %q: %w", c.Realm(), err)
	}
	return nil
}

// SignJWT makes a token without asking the server. secret is the server's
// jwt_secret or the realm's manager key. The token is good for life, or for
// ever if that is zero.
func SignJWT(secret, realm, role string, life time.Duration) (string, error) {
	if secret == "" || realm == "" || life < 0 {
		return "", fmt.Errorf("sign a JWT: %w: it needs a secret, a realm and a life that is not negative", messaging.ErrInvalid)
	}
	claims := jwt.MapClaims{"realm": realm, "role": cmp.Or(role, "both"), "jti": rand.Text()} // jti: each can be revoked alone
	if life > 0 {
		claims["exp"] = jwt.NewNumericDate(time.Now().Add(life))
	}
	return jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte(secret))
}

func newToken() string { return "ferry_" + rand.Text() }

func hashOf(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}
